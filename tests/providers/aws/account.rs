//! An AWS account in moto, behind a proxy that adds what moto's EKS lacks.

use std::collections::BTreeSet;
use std::fs::File;
use std::net::{Ipv4Addr, TcpStream};

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::CONTENT_LENGTH;
use http_body_util::BodyExt;
use regex::Regex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

use super::endpoint::Endpoint;
use crate::interop::given;
use crate::interop::pod::free_port;
use crate::interop::site::Site;
use crate::support::{Process, eventually};

pub const REGION: &str = "us-east-1";

pub struct Account {
    /// Of every service.
    pub url: String,
    moto: kube::Client,
    runtime: Runtime,
    _process: Process,
}

impl Account {
    /// With the roles that the provider's users make beforehand.
    pub fn start(site: &Site, endpoint: &Endpoint) -> Self {
        let (port, runtime) = (free_port(), Runtime::new().unwrap());
        let log = File::create(site.cluster.scratch.join("moto.log")).unwrap();
        let mut command = site.command(given("MOTO_SERVER"), &format!("--host 127.0.0.1 --port {port}"));
        let process = Process::spawn(command.env("AWS_EC2_METADATA_DISABLED", "true").stderr(log));
        eventually(|| TcpStream::connect((Ipv4Addr::LOCALHOST, port)).or(Err("moto to listen".to_owned())));
        let config = kube::Config::new(format!("http://127.0.0.1:{port}").parse().unwrap());
        let moto = runtime.block_on(async { kube::Client::try_from(config).unwrap() });
        let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let account = Self { url, moto: moto.clone(), runtime, _process: process };

        for role in ["control-plane", "nodes"] {
            account.call("iam", &format!("CreateRole&RoleName={role}&AssumeRolePolicyDocument=%7B%7D"));
        }
        account.call("iam", "CreateInstanceProfile&InstanceProfileName=nodes");
        // EKS makes this group with the cluster.
        let group = account
            .find("ec2", "CreateSecurityGroup&GroupName=eks&GroupDescription=eks", "groupId")
            .remove(0);
        account.call(
            "ec2",
            &format!("CreateTags&ResourceId.1={group}&Tag.1.Key=aws:eks:cluster-name&Tag.1.Value=demo"),
        );
        let additions = json!({
            "endpoint": endpoint.url,
            "certificateAuthority": {"data": BASE64_STANDARD.encode(&endpoint.authority)},
            "resourcesVpcConfig": {"clusterSecurityGroupId": group, "endpointPublicAccess": true, "publicAccessCidrs": ["0.0.0.0/0"]},
        });
        let router = axum::Router::new().fallback(forward).with_state((moto, additions));
        account.runtime.spawn(axum::serve(listener, router).into_future());
        account
    }

    /// Puts the IDs of the default network and of an image into a manifest.
    pub fn fill_in(&self, manifest: &str) -> String {
        let subnets = self.find("ec2", "DescribeSubnets", "subnetId");
        manifest
            .replace("$REGION", REGION)
            .replace("$VPC", &self.find("ec2", "DescribeVpcs", "vpcId")[0])
            .replace("$SUBNET_1", &subnets[0])
            .replace("$SUBNET_2", &subnets[1])
            .replace("$IMAGE", &self.find("ec2", "DescribeImages", "imageId")[0])
    }

    /// The provider IDs of those that are running.
    pub fn instances(&self) -> BTreeSet<String> {
        let reply =
            self.call("ec2", "DescribeInstances&Filter.1.Name=instance-state-name&Filter.1.Value.1=running");
        let (zones, ids) = (texts(&reply, "availabilityZone"), texts(&reply, "instanceId"));
        assert_eq!(zones.len(), ids.len(), "{reply}");
        zones.iter().zip(ids).map(|(zone, id)| format!("aws:///{zone}/{id}")).collect()
    }

    pub fn assert_empty(&self) {
        assert_eq!(self.instances(), BTreeSet::new());
        assert_eq!(self.find("autoscaling", "DescribeAutoScalingGroups", "AutoScalingGroupName"), [""; 0]);
        assert_eq!(self.find("ec2", "DescribeLaunchTemplates", "launchTemplateName"), [""; 0]);
        let clusters: Value = serde_json::from_str(&self.send("eks", "GET", "/clusters", "")).unwrap();
        assert_eq!(clusters["clusters"], json!([]));
    }

    fn find(&self, service: &str, action: &str, element: &str) -> Vec<String> {
        texts(&self.call(service, action), element)
    }

    /// `action` is followed by its parameters, as in a query.
    fn call(&self, service: &str, action: &str) -> String {
        self.send(service, "POST", "/", &format!("Action={action}"))
    }

    /// moto checks no signature, but learns the service and the region from it.
    fn send(&self, service: &str, method: &str, path: &str, body: &str) -> String {
        let signature =
            format!("AWS4-HMAC-SHA256 Credential=test/20260101/{REGION}/{service}/aws4_request, Signature=0");
        let request = http::Request::builder().method(method).uri(path).header("authorization", signature);
        let r#type = if body.is_empty() { "application/json" } else { "application/x-www-form-urlencoded" };
        let request = request.header("content-type", r#type);
        self.runtime.block_on(self.moto.request_text(request.body(body.into()).unwrap())).unwrap()
    }
}

fn texts(xml: &str, element: &str) -> Vec<String> {
    let pattern = Regex::new(&format!("<{element}>([^<]*)<")).unwrap();
    pattern.captures_iter(xml).map(|found| found[1].to_owned()).collect()
}

/// moto has no add-ons, and its clusters have an endpoint that leads nowhere.
async fn forward(State((moto, additions)): State<(kube::Client, Value)>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    if head.uri.path().ends_with("/addons") {
        return json!({"addons": []}).to_string().into_response();
    }
    let request = http::Request::from_parts(head, body.collect().await.unwrap().to_bytes().into());
    let (mut head, body) = moto.send(request).await.unwrap().into_parts();
    let mut body = body.collect().await.unwrap().to_bytes();
    if let Ok(mut reply) = serde_json::from_slice::<Value>(&body)
        && let Some(cluster) = reply.get_mut("cluster")
    {
        json_patch::merge(cluster, &additions);
        body = reply.to_string().into();
        head.headers.remove(CONTENT_LENGTH);
    }
    Response::from_parts(head, body.into())
}
