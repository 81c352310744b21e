//! Stands between one manager and the API server, and carries the faults out.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures::stream::{self, BoxStream};
use futures::{AsyncBufReadExt, StreamExt, TryStreamExt};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::faults::{Fault, Weather};
use super::life::CLUSTERS;
use super::site::Site;
use crate::simulator;
use crate::support::{Manager, Test};

const LONGEST_DELAY: Duration = Duration::from_secs(3);
const LONGEST_CUT_OFF: Duration = Duration::from_secs(5);

type Parts = BoxStream<'static, anyhow::Result<Frame<Bytes>>>;
type Reply = http::Response<StreamBody<Parts>>;

pub struct Proxy {
    pub manager: Mutex<Manager>,
    pub weather: Mutex<Weather>,
    /// The restarts of the API server that the judge has caught up with. The manager is kept out until then, since a
    /// watch cannot resume across one, and the judge would miss what it did.
    pub restarts_seen: AtomicU32,
    is_closed: AtomicBool,
    closing: Arc<Notify>,
    site: Arc<Site>,
    namespace: String,
    /// Signs in as the manager.
    client: kube::Client,
}

impl Proxy {
    /// It listens for as long as the second value lives. The manager is not yet started.
    pub fn start(site: &Arc<Site>, test: &Test, weather: Weather) -> (Arc<Self>, AbortOnDropHandle<()>) {
        let listener = site.runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).unwrap();
        let mut manager = test.manager.replica("proxied");
        manager.connect_to(listener.local_addr().unwrap());
        let proxy = Arc::new(Self {
            manager: Mutex::new(manager),
            weather: Mutex::new(weather),
            restarts_seen: AtomicU32::new(u32::MAX),
            is_closed: AtomicBool::new(false),
            closing: Arc::default(),
            site: site.clone(),
            namespace: test.namespace.clone(),
            client: site.runtime.block_on(simulator::connect(&test.manager.kubeconfig)),
        });
        let task = site.runtime.spawn(proxy.clone().listen(listener));
        (proxy, AbortOnDropHandle::new(task))
    }

    /// To the manager, this is an outage of the API server.
    pub fn close_for(&self, time: Duration) {
        self.is_closed.store(true, Ordering::Relaxed);
        self.closing.notify_waiters();
        std::thread::sleep(time);
        self.is_closed.store(false, Ordering::Relaxed);
    }

    async fn listen(self: Arc<Self>, listener: TcpListener) {
        let mut connections = tokio::task::JoinSet::new();
        loop {
            let (this, (stream, _)) = (self.clone(), listener.accept().await.unwrap());
            connections.spawn(async move {
                stream.set_nodelay(true).unwrap();
                let service = hyper::service::service_fn(|request| this.clone().serve(request));
                let server = hyper::server::conn::http1::Builder::new();
                tokio::select! {
                    _ = server.serve_connection(TokioIo::new(stream), service) => {}
                    () = this.closing.notified() => {}
                }
            });
        }
    }

    /// An error breaks the connection.
    async fn serve(self: Arc<Self>, request: http::Request<Incoming>) -> anyhow::Result<Reply> {
        let (mut head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes().to_vec();
        let is_witnessed = self.restarts_seen.load(Ordering::Relaxed) == self.site.restarts();
        ensure!(is_witnessed && !self.is_closed.load(Ordering::Relaxed));
        let is_watch = head.uri.query().is_some_and(|query| query.contains("watch=true"));
        let fault = match head.method {
            http::Method::GET => self.weather.lock().at_read(),
            _ => self.weather.lock().at_write(),
        };
        match fault {
            Some(Fault::Refuse(code)) => return Ok(whole(code, failure(code).to_string().into())),
            Some(Fault::KillBeforeWrite) => return self.kill().await,
            Some(Fault::CutOffWorkload) => self.cut_off_a_workload(),
            Some(Fault::RestartApiServer) => {
                let site = self.site.clone();
                tokio::task::spawn_blocking(move || site.restart_api_server());
            }
            _ => {}
        }

        head.headers.remove(http::header::HOST);
        let reply = self.client.send(http::Request::from_parts(head, body.into())).await?;
        let code = reply.status().as_u16();
        if is_watch && code == 200 {
            return Ok(streamed(code, self.disturb(reply.into_body())));
        }
        let body = reply.into_body().collect().await?.to_bytes();
        match fault {
            Some(Fault::KillAfterWrite) => self.kill().await,
            Some(Fault::DropReply) => bail!("dropped"),
            Some(Fault::MisreportWrite) => Ok(whole(504, failure(504).to_string().into())),
            _ => Ok(whole(code, body)),
        }
    }

    /// And starts it again.
    async fn kill(self: Arc<Self>) -> anyhow::Result<Reply> {
        let restart = move || {
            let mut manager = self.manager.lock();
            manager.kill();
            manager.spawn();
        };
        tokio::task::spawn_blocking(restart).await?;
        bail!("killed")
    }

    fn cut_off_a_workload(&self) {
        let [place, length] = [(); 2].map(|()| self.weather.lock().share());
        let cluster = format!("{}.{}", self.namespace, CLUSTERS[(place * CLUSTERS.len() as f64) as usize]);
        let Some(workload) = self.site.provider.server.cluster(&cluster) else { return };
        tokio::spawn(async move {
            workload.is_cut_off.send_replace(true);
            tokio::time::sleep(LONGEST_CUT_OFF.mul_f64(length)).await;
            workload.is_cut_off.send_replace(false);
        });
    }

    /// Delayed events keep their order, as on a slow connection.
    fn disturb(self: Arc<Self>, events: kube::client::Body) -> Parts {
        let lines = events.into_data_stream().map_err(std::io::Error::other).into_async_read().lines();
        let next = async |(this, lines): (Arc<Self>, Option<BoxStream<'static, std::io::Result<String>>>)| {
            let mut lines = lines?;
            let line = lines.next().await?.context("the watch broke");
            let (fault, share) = {
                let mut weather = this.weather.lock();
                (weather.at_event(), weather.share())
            };
            if fault == Some(Fault::ExpireWatch) {
                return Some((
                    Ok(json!({"type": "ERROR", "object": failure(410)}).to_string()),
                    (this, None),
                ));
            }
            if fault == Some(Fault::DelayWatch) {
                tokio::time::sleep_until(Instant::now() + LONGEST_DELAY.mul_f64(share * share)).await;
            }
            Some((line, (this, Some(lines))))
        };
        stream::unfold((self, Some(lines.boxed())), next)
            .map_ok(|line| Frame::data((line + "\n").into()))
            .boxed()
    }
}

fn failure(code: u16) -> Value {
    json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code, "message": format!("injected {code}")})
}

fn whole(code: u16, body: Bytes) -> Reply {
    streamed(code, stream::iter([Ok(Frame::data(body))]).boxed())
}

fn streamed(code: u16, parts: Parts) -> Reply {
    let reply = http::Response::builder().status(code).header("content-type", "application/json");
    reply.body(StreamBody::new(parts)).unwrap()
}
