//! Every workload cluster's API, over TLS and HTTP/2. Hosted control planes share one loopback port, on which the token
//! says which cluster is meant.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::pki::{Algorithm, Authority};
use capstan_api::{SignedDuration, Timestamp};
use futures::stream::{self, BoxStream, StreamExt};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::server::TlsStream;

use super::workload::{Workload, render};
use crate::support::http2_acceptor;

/// API version, collection, kind, and whether it has namespaces. All but the first four are always empty.
const SERVED: [(&str, &str, &str, bool); 9] = [
    ("v1", "nodes", "Node", false),
    ("v1", "pods", "Pod", true),
    ("v1", "secrets", "Secret", true),
    ("v1", "namespaces", "Namespace", false),
    ("v1", "persistentvolumes", "PersistentVolume", false),
    ("v1", "persistentvolumeclaims", "PersistentVolumeClaim", true),
    ("apps/v1", "daemonsets", "DaemonSet", true),
    ("policy/v1", "poddisruptionbudgets", "PodDisruptionBudget", true),
    ("storage.k8s.io/v1", "volumeattachments", "VolumeAttachment", false),
];
/// For each connection, as kube-apiserver allows.
const STREAMS: u32 = 100;
const HEARTBEAT: Duration = Duration::from_mins(5);

type Clusters = Arc<Mutex<HashMap<String, Arc<Workload>>>>;
type Reply = http::Response<StreamBody<BoxStream<'static, std::io::Result<Frame<Bytes>>>>>;

pub struct Server {
    port: u16,
    pub authority: String,
    clusters: Clusters,
}

impl Server {
    pub async fn start() -> Self {
        let year = SignedDuration::from_hours(365 * 24);
        let ca = Authority::generate("simulator", Algorithm::EcdsaP256, year, Timestamp::now()).unwrap();
        let (tls, clusters) = (http2_acceptor(&ca, &["127.0.0.1"]), Clusters::default());
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let (port, shared) = (listener.local_addr().unwrap().port(), clusters.clone());
        tokio::spawn(async move {
            loop {
                let (tls, clusters, (client, _)) =
                    (tls.clone(), shared.clone(), listener.accept().await.unwrap());
                tokio::spawn(async move {
                    client.set_nodelay(true)?;
                    let find = move |token: Option<&str>| clusters.lock().get(token?).cloned();
                    serve_connection(tls.accept(client).await?, find).await
                });
            }
        });
        Self { port, authority: ca.certificate, clusters }
    }

    pub fn endpoint(&self) -> Value {
        json!({"host": "127.0.0.1", "port": self.port})
    }

    pub fn kubeconfig(&self, cluster: &str) -> String {
        let (server, ca) =
            (format!("https://127.0.0.1:{}", self.port), BASE64_STANDARD.encode(&self.authority));
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [{"name": "a", "cluster": {"server": server, "certificate-authority-data": ca}}],
            "users": [{"name": "a", "user": {"token": cluster}}],
        });
        kubeconfig.to_string()
    }

    /// Or finds it, if it is there.
    pub fn add(&self, cluster: &str) -> Arc<Workload> {
        let start = || {
            let workload = Arc::new(Workload::new());
            let alive = Arc::downgrade(&workload);
            tokio::spawn(async move {
                tokio::time::sleep(HEARTBEAT.mul_f64(rand::random())).await;
                while alive.upgrade().inspect(|workload| workload.heartbeat()).is_some() {
                    tokio::time::sleep(HEARTBEAT).await;
                }
            });
            workload
        };
        self.clusters.lock().entry(cluster.to_owned()).or_insert_with(start).clone()
    }

    pub fn cluster(&self, cluster: &str) -> Option<Arc<Workload>> {
        self.clusters.lock().get(cluster).cloned()
    }

    pub fn remove(&self, cluster: &str) {
        self.clusters.lock().remove(cluster);
    }
}

/// `find` gives the cluster for a request's token.
pub async fn serve_connection(
    stream: TlsStream<TcpStream>,
    find: impl Fn(Option<&str>) -> Option<Arc<Workload>>,
) -> anyhow::Result<()> {
    let service = hyper::service::service_fn(|request: http::Request<Incoming>| {
        let authorization = request.headers().get("authorization");
        let workload = find(authorization.and_then(|value| value.to_str().ok()?.strip_prefix("Bearer ")));
        serve(request, workload)
    });
    let mut server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    Ok(server.max_concurrent_streams(STREAMS).serve_connection(TokioIo::new(stream), service).await?)
}

async fn serve(request: http::Request<Incoming>, workload: Option<Arc<Workload>>) -> anyhow::Result<Reply> {
    let (head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    anyhow::ensure!(!workload.as_ref().is_some_and(|workload| *workload.is_cut_off.borrow()), "cut off");
    Ok(workload.ok_or(503).and_then(|workload| answer(workload, &head, &body)).unwrap_or_else(|code| {
        let reason = http::StatusCode::from_u16(code).unwrap().canonical_reason().unwrap().replace(' ', "");
        let details = json!({"name": head.uri.path().rsplit('/').next()});
        reply(code, &json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code, "reason": reason, "details": details}))
    }))
}

fn reply(code: u16, body: &Value) -> Reply {
    streamed(code, stream::iter([Ok(render(body))]).boxed())
}

fn streamed(code: u16, parts: BoxStream<'static, std::io::Result<String>>) -> Reply {
    let body = StreamBody::new(parts.map(|part| Ok(Frame::data(part?.into()))).boxed());
    http::Response::builder().status(code).header("content-type", "application/json").body(body).unwrap()
}

/// The error is a status code.
fn answer(workload: Arc<Workload>, head: &http::request::Parts, body: &[u8]) -> Result<Reply, u16> {
    let (api_version, steps) = match head.uri.path().split('/').skip(1).collect::<Vec<_>>()[..] {
        ["api", "v1", ref rest @ ..] => ("v1".to_owned(), rest.to_vec()),
        ["apis", group, version, ref rest @ ..] => (format!("{group}/{version}"), rest.to_vec()),
        [root] => return Ok(reply(200, &describe_root(root))),
        _ => return Err(404),
    };
    let (collection, rest) = match steps[..] {
        [] => return Ok(reply(200, &describe_version(&api_version))),
        ["namespaces", _, collection, ref rest @ ..] | [collection, ref rest @ ..] => (collection, rest),
    };
    let &(_, collection, kind, _) =
        SERVED.iter().find(|it| it.0 == api_version && it.1 == collection).ok_or(404_u16)?;
    let success = json!({"apiVersion": "v1", "kind": "Status", "status": "Success"});
    let found = match (head.method.as_str(), rest) {
        ("GET", []) => return Ok(Query::new(workload, collection, &api_version, kind, head).answer()),
        ("POST", []) => Some(workload.create(collection, serde_json::from_slice(body).or(Err(400_u16))?)?),
        ("GET", [name]) => workload.get(collection, name),
        ("PATCH", [name]) => {
            Some(workload.patch(collection, name, &serde_json::from_slice(body).or(Err(400_u16))?)?)
        }
        ("DELETE", [name]) | ("POST", [name, "eviction"]) => {
            workload.delete(collection, name).map(|_| success)
        }
        _ => return Err(405),
    };
    Ok(reply(200, &found.ok_or(404_u16)?))
}

/// Any other is a health endpoint.
fn describe_root(root: &str) -> Value {
    let group = |(api_version, ..): &(&str, _, _, _)| {
        let (name, version) = api_version.split_once('/')?;
        let version = json!({"groupVersion": api_version, "version": version});
        Some(json!({"name": name, "versions": [version], "preferredVersion": version}))
    };
    match root {
        "api" => json!({"kind": "APIVersions", "versions": ["v1"]}),
        "apis" => {
            json!({"kind": "APIGroupList", "groups": Value::from_iter(SERVED.iter().filter_map(group))})
        }
        _ => json!({}),
    }
}

fn describe_version(api_version: &str) -> Value {
    let resources = SERVED.iter().filter(|it| it.0 == api_version).map(|(_, name, kind, is_namespaced)| {
        json!({"name": name, "kind": kind, "namespaced": is_namespaced, "verbs": ["get", "list", "watch", "patch", "delete"]})
    });
    json!({"kind": "APIResourceList", "groupVersion": api_version, "resources": Value::from_iter(resources)})
}

/// A list or a watch.
struct Query {
    workload: Arc<Workload>,
    collection: &'static str,
    /// An object of the kind, with nothing in it.
    blank: Value,
    options: HashMap<String, String>,
}

impl Query {
    fn new(
        workload: Arc<Workload>,
        collection: &'static str,
        api_version: &str,
        kind: &str,
        head: &http::request::Parts,
    ) -> Self {
        let options =
            form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
        Self { workload, collection, blank: json!({"apiVersion": api_version, "kind": kind}), options }
    }

    fn option(&self, name: &str) -> Option<&str> {
        self.options.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// It knows only selectors that ask for equality. No object here has a label that a manager selects in another way.
    fn selects(&self, object: &Value) -> bool {
        let has_field = |term: &str| {
            let (path, value) = term.split_once('=').unwrap();
            path.split('.').fold(object, |parent, name| &parent[name]) == value
        };
        let has_label = |term: &str| {
            term.split_once('=').is_some_and(|(key, value)| object["metadata"]["labels"][key] == value)
        };
        self.option("labelSelector").is_none_or(|terms| terms.split(',').all(has_label))
            && self.option("fieldSelector").is_none_or(|terms| terms.split(',').all(has_field))
    }

    /// Each page has the version of the first, so that a watch from there misses nothing.
    fn page(&self) -> Value {
        let (first_version, after) = self.option("continue").and_then(|token| token.split_once('/')).unzip();
        let is_later = |object: &Value| object["metadata"]["name"].as_str() > after;
        let (mut items, version) =
            self.workload.list(self.collection, |object| is_later(object) && self.selects(object));
        let version = first_version.map_or_else(|| version.to_string(), str::to_owned);
        let mut page = self.blank.clone();
        page["kind"] = format!("{}List", self.blank["kind"].as_str().unwrap()).into();
        page["metadata"] = json!({"resourceVersion": version});
        let limit: usize = self.option("limit").map_or(0, |text| text.parse().unwrap());
        if (1..items.len()).contains(&limit) {
            items.truncate(limit);
            let last = items[limit - 1]["metadata"]["name"].as_str().unwrap();
            page["metadata"]["continue"] = format!("{version}/{last}").into();
        }
        page["items"] = items.into();
        page
    }

    fn answer(self) -> Reply {
        if self.option("watch").is_none() {
            return reply(200, &self.page());
        }
        let given = self.option("resourceVersion").and_then(|text| text.parse().ok());
        let (first, version) = match given.filter(|_| self.option("sendInitialEvents").is_none()) {
            Some(version) => (Vec::new(), version),
            None => {
                let (items, version) = self.workload.list(self.collection, |object| self.selects(object));
                let mut end = self.blank.clone();
                end["metadata"] = json!({"resourceVersion": version.to_string(), "annotations": {"k8s.io/initial-events-end": "true"}});
                let added = items.into_iter().map(|object| json!({"type": "ADDED", "object": object}));
                (added.chain([json!({"type": "BOOKMARK", "object": end})]).collect(), version)
            }
        };
        let term =
            Duration::from_secs(self.option("timeoutSeconds").map_or(1800, |text| text.parse().unwrap()));
        let mut is_cut_off = self.workload.is_cut_off.subscribe();
        let later = stream::unfold((self, Some(version)), async |(query, version)| {
            let version = version?;
            drop(query.workload.version.subscribe().wait_for(|now| *now > version).await);
            let Some((mut events, version)) = query.workload.events_since(version, query.collection) else {
                let gone = json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": 410, "reason": "Expired"});
                return Some((vec![json!({"type": "ERROR", "object": gone})], (query, None)));
            };
            events.retain(|event| query.selects(&event["object"]));
            Some((events, (query, Some(version))))
        });
        let events = stream::iter(first).chain(later.flat_map(stream::iter));
        let end = stream::once(async move {
            let cut = tokio::time::timeout(term, is_cut_off.wait_for(|is_cut_off| *is_cut_off)).await;
            cut.is_ok().then(|| Err(std::io::ErrorKind::ConnectionReset.into()))
        });
        let parts = stream::select(events.map(|event| Some(Ok(render(&event) + "\n"))), end);
        streamed(200, parts.scan((), |(), part| std::future::ready(part)).boxed())
    }
}

#[test]
fn a_list_heeds_its_selector_and_comes_in_pages() {
    let workload = Arc::new(Workload::new());
    ["a", "b", "c"].into_iter().for_each(|name| workload.boot(name, name, "v1.34.0"));
    let list = |query: &str| {
        let (head, ()) = http::Request::get(format!("/api/v1/nodes?{query}")).body(()).unwrap().into_parts();
        let page = Query::new(workload.clone(), "nodes", "v1", "Node", &head).page();
        let names =
            page["items"].as_array().unwrap().iter().map(|node| node["metadata"]["name"].as_str().unwrap());
        (String::from_iter(names), page["metadata"]["continue"].as_str().map(str::to_owned))
    };
    assert_eq!(list("limit=1&fieldSelector=metadata.name%3Dabsent"), (String::new(), None));
    assert_eq!(list("fieldSelector=metadata.name%3Db"), ("b".to_owned(), None));
    let (names, token) = list("limit=2&continue=");
    assert_eq!(names, "ab");
    assert_eq!(list(&format!("limit=2&continue={}", token.unwrap())), ("c".to_owned(), None));
}
