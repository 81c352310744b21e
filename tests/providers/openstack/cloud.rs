//! As much of Keystone, Nova and Neutron as the provider asks for, with one existing network.

use std::net::Ipv4Addr;
use std::sync::Arc;

use axum::extract::State;
use axum::response::IntoResponse;
use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::{SignedDuration, Time, Timestamp};
use http::{Method, StatusCode, Uri};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

use super::hosts::Hosts;
use crate::interop::{items, text};

pub const NETWORK: &str = "00000000-0000-4000-8000-0000000000a0";
const SUBNET: &str = "00000000-0000-4000-8000-0000000000b0";

pub struct Cloud {
    project: Arc<Mutex<Project>>,
    _runtime: Runtime,
}

struct Project {
    url: String,
    hosts: Hosts,
    servers: Vec<Value>,
    ports: Vec<Value>,
    /// Numbers IDs and addresses.
    created: u8,
}

impl Cloud {
    pub fn start(hosts: Hosts) -> Self {
        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let project = Project { url, hosts, servers: Vec::new(), ports: Vec::new(), created: 0 };
        let project = Arc::new(Mutex::new(project));
        let router = axum::Router::new().fallback(serve).with_state(project.clone());
        runtime.spawn(axum::serve(listener, router).into_future());
        Self { project, _runtime: runtime }
    }

    pub fn auth_url(&self) -> String {
        format!("{}/identity/v3", self.project.lock().url)
    }

    pub fn servers(&self) -> Vec<Value> {
        self.project.lock().servers.clone()
    }

    pub fn ports(&self) -> Vec<Value> {
        self.project.lock().ports.clone()
    }

    /// A server stays in BUILD until its name is chosen here. It then boots from its user data, if it has any.
    pub fn finish_building(&self, is_chosen: impl Fn(&str) -> bool) {
        let Project { hosts, servers, .. } = &mut *self.project.lock();
        for server in servers.iter_mut().filter(|it| it["status"] == "BUILD" && is_chosen(text(&it["name"])))
        {
            server["status"] = "ACTIVE".into();
            if let Some(data) = server["user_data"].as_str().filter(|data| !data.is_empty()) {
                hosts.boot(
                    text(&server["name"]),
                    &format!("openstack:///{}", text(&server["id"])),
                    text(&server["addresses"]["private"][0]["addr"]),
                    &BASE64_STANDARD.decode(data).unwrap(),
                );
            }
        }
    }
}

async fn serve(
    State(project): State<Arc<Mutex<Project>>>,
    method: Method,
    uri: Uri,
    body: String,
) -> impl IntoResponse {
    let (code, reply) =
        project.lock().answer(&method, &uri, &serde_json::from_str(&body).unwrap_or_default());
    let headers = [("content-type", "application/json"), ("x-subject-token", "simulated")];
    (StatusCode::from_u16(code).unwrap(), headers, reply.to_string())
}

impl Project {
    fn answer(&mut self, method: &Method, uri: &Uri, body: &Value) -> (u16, Value) {
        let network = json!({"id": NETWORK, "name": "private", "subnets": [SUBNET]});
        let subnet = json!({"id": SUBNET, "name": "private", "network_id": NETWORK, "cidr": "127.10.0.0/24"});
        let steps = Vec::from_iter(uri.path().split('/').filter(|step| !step.is_empty()));
        match (method.as_str(), &steps[..]) {
            ("POST", ["identity", "v3", "auth", "tokens"]) => (201, self.token()),
            ("GET", ["identity", "v3", "auth", "tokens"]) => (200, self.token()),
            ("GET", ["compute", "v2.1"]) => {
                let version =
                    json!({"id": "v2.1", "status": "CURRENT", "min_version": "2.1", "version": "2.96"});
                (200, json!({"version": version}))
            }
            ("GET", ["compute", "v2.1", "os-availability-zone"]) => {
                let zones =
                    ["a", "b"].map(|name| json!({"zoneName": name, "zoneState": {"available": true}}));
                (200, json!({"availabilityZoneInfo": zones}))
            }
            ("POST", ["compute", "v2.1", "servers"]) => {
                (202, json!({"server": self.add_server(&body["server"])}))
            }
            ("GET", ["compute", "v2.1", "servers", "detail"]) => {
                (200, json!({"servers": select(&self.servers, uri)}))
            }
            ("GET", ["compute", "v2.1", "servers", id]) => {
                let found = self.servers.iter().find(|it| it["id"] == *id);
                found.map_or((404, json!({})), |server| (200, json!({"server": server})))
            }
            ("DELETE", ["compute", "v2.1", "servers", id]) => {
                for server in self.servers.extract_if(.., |it| it["id"] == *id) {
                    self.hosts.destroy(text(&server["name"]));
                }
                (204, Value::Null)
            }
            ("GET", ["network"]) => (200, json!({"versions": [{"id": "v2.0", "status": "CURRENT"}]})),
            ("GET", ["network", "v2.0", "networks", NETWORK]) => (200, json!({"network": network})),
            ("GET", ["network", "v2.0", "subnets", SUBNET]) => (200, json!({"subnet": subnet})),
            ("GET", ["network", "v2.0", "subnets"]) => (200, json!({"subnets": [subnet]})),
            ("GET", ["network", "v2.0", "extensions"]) => (200, json!({"extensions": []})),
            ("GET", ["network", "v2.0", "security-groups"]) => (200, json!({"security_groups": []})),
            ("POST", ["network", "v2.0", "ports"]) => (201, json!({"port": self.add_port(&body["port"])})),
            ("GET", ["network", "v2.0", "ports"]) => (200, json!({"ports": select(&self.ports, uri)})),
            ("DELETE", ["network", "v2.0", "ports", id]) => {
                self.ports.retain(|it| it["id"] != *id);
                (204, Value::Null)
            }
            _ => {
                eprintln!("The simulated OpenStack lacks {method} {uri}");
                (501, json!({}))
            }
        }
    }

    fn token(&self) -> Value {
        let services = [("identity", "identity/v3"), ("compute", "compute/v2.1"), ("network", "network")];
        let catalog = services.map(|(r#type, path)| {
            json!({"type": r#type, "endpoints": [{"interface": "public", "url": format!("{}/{path}", self.url)}]})
        });
        let end = Time(Timestamp::now() + SignedDuration::from_hours(2));
        json!({"token": {"expires_at": end, "project": {"id": "demo", "name": "demo"}, "catalog": catalog}})
    }

    fn next_id(&mut self) -> String {
        self.created += 1;
        format!("00000000-0000-4000-9000-{:012}", self.created)
    }

    fn add_port(&mut self, wanted: &Value) -> Value {
        let port = json!({
            "id": self.next_id(), "name": wanted["name"], "network_id": wanted["network_id"],
            "fixed_ips": [{"subnet_id": SUBNET, "ip_address": Ipv4Addr::new(127, 10, 0, self.created)}],
        });
        self.ports.push(port.clone());
        port
    }

    fn add_server(&mut self, wanted: &Value) -> Value {
        let id = self.next_id();
        let port =
            self.ports.iter_mut().find(|it| it["id"] == items(&wanted["networks"])[0]["port"]).unwrap();
        port["device_id"] = id.as_str().into();
        let address =
            json!({"addr": port["fixed_ips"][0]["ip_address"], "version": 4, "OS-EXT-IPS:type": "fixed"});
        let server = json!({
            "id": id, "name": wanted["name"], "status": "BUILD", "image": {"id": wanted["imageRef"]},
            "addresses": {"private": [address]}, "user_data": wanted["user_data"],
        });
        self.servers.push(server.clone());
        server
    }
}

/// Heeds the filters on fields that hold text. Nova takes a name as a regular expression, which the provider anchors.
fn select(all: &[Value], uri: &Uri) -> Value {
    let filters = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    let filters = filters.filter(|(field, _)| ["id", "name", "network_id", "device_id"].contains(&&**field));
    let is_selected =
        |it: &&Value| filters.clone().all(|(field, value)| it[&*field] == value.trim_matches(['^', '$']));
    all.iter().filter(is_selected).cloned().collect()
}
