//! A real S3 server, MinIO, on an address of its own.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::process::{Command, Stdio};

use capstan_api::pki::{Algorithm, Authority, Subject};
use capstan_api::{SignedDuration, Timestamp};
use serde_json::json;
use tempfile::TempDir;

use super::{Process, Test, eventually, output, signal, tool};

pub const BUCKET: &str = "snapshots";
pub const USER: &str = "capstan";
pub const PASSWORD: &str = "password-of-the-store";
pub const KEY: &str = "the-key-of-the-snapshots-0123456789";

pub struct S3 {
    address: SocketAddr,
    process: Option<Process>,
    dir: TempDir,
    /// The PEM of its CA, if it serves TLS.
    ca: Option<String>,
}

impl S3 {
    /// It is down until [`Self::start`].
    pub fn new() -> Self {
        let host =
            Ipv4Addr::new(127, rand::random_range(64..128), rand::random(), rand::random_range(1..255));
        Self::at(host)
    }

    pub fn at(host: Ipv4Addr) -> Self {
        Self { address: (host, 9000).into(), process: None, dir: TempDir::new().unwrap(), ca: None }
    }

    pub fn with_tls(mut self) -> Self {
        let (algorithm, day, now) = (Algorithm::EcdsaP256, SignedDuration::from_hours(24), Timestamp::now());
        let ca = Authority::generate("store", algorithm, day, now).unwrap();
        let subject = Subject::Server { name: "minio", hosts: &[&self.address.ip().to_string()] };
        let own = Authority::load(&ca).unwrap().issue(subject, algorithm, day, now).unwrap();
        let folder = self.dir.path().join(".minio/certs");
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("public.crt"), own.certificate).unwrap();
        fs::write(folder.join("private.key"), own.key).unwrap();
        self.ca = Some(ca.certificate);
        self
    }

    pub fn endpoint(&self) -> String {
        format!("http{}://{}", if self.ca.is_some() { "s" } else { "" }, self.address)
    }

    /// Applies the sample's EtcdSnapshotPolicy `all` for this store, with its two Secrets.
    pub fn apply_policy(&self, test: &Test) {
        let credentials = json!({"accessKeyID": USER, "secretAccessKey": PASSWORD, "ca.crt": self.ca.as_deref().unwrap_or_default()});
        for (name, entries) in [("snapshot-store", credentials), ("snapshot-key", json!({"key": KEY}))] {
            test.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": entries}));
        }
        test.apply(
            include_str!("../../config/samples/etcd-snapshots.yaml")
                .replace("http://127.0.0.1:9000", &self.endpoint()),
        );
    }

    pub fn edit_object(&self, path: &str, edit: impl FnOnce(&mut Vec<u8>)) {
        let (url, file) = (format!("{}/{BUCKET}/{path}", self.endpoint()), self.dir.path().join("object"));
        output(signed_curl().arg("--output").arg(&file).arg(&url));
        let mut bytes = fs::read(&file).unwrap();
        edit(&mut bytes);
        fs::write(&file, bytes).unwrap();
        output(signed_curl().arg("--upload-file").arg(&file).arg(&url));
    }

    /// Zero removes the quota.
    pub fn set_quota(&self, bytes: u64) {
        let url = format!("{}/minio/admin/v3/set-bucket-quota?bucket={BUCKET}", self.endpoint());
        let quota = json!({"quota": bytes, "size": bytes, "quotatype": "hard"});
        output(signed_curl().args(["--request", "PUT", "--data", &quota.to_string(), &url]));
    }

    /// While `during` runs, the store accepts connections and answers nothing.
    pub fn frozen(&self, during: impl FnOnce()) {
        let id = self.process.as_ref().unwrap().id().into();
        signal("STOP", id);
        during();
        signal("CONT", id);
    }

    pub fn stop(&mut self) {
        self.process = None;
    }

    pub fn start(&mut self) {
        let data = self.dir.path().join("data");
        fs::create_dir_all(data.join(BUCKET)).unwrap();
        let mut minio = Command::new(tool("minio"));
        minio.args(["server", "--quiet", "--address", &self.address.to_string()]).arg(data).env_clear();
        // By default it asks its maker for updates, and serves a console on every interface.
        minio.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off"), ("MINIO_CALLHOME_ENABLE", "off")]);
        minio
            .envs([("MINIO_ROOT_USER", USER), ("MINIO_ROOT_PASSWORD", PASSWORD)])
            .env("HOME", self.dir.path());
        self.process = Some(Process::spawn(minio.stdout(Stdio::null()).stderr(Stdio::null())));
        eventually(|| TcpStream::connect(self.address).map_err(|error| error.to_string()));
    }
}

fn signed_curl() -> Command {
    let mut curl = Command::new("curl");
    curl.args([
        "--fail",
        "--silent",
        "--show-error",
        "--noproxy",
        "*",
        "--aws-sigv4",
        "aws:amz:us-east-1:s3",
    ]);
    curl.args([
        "--user",
        &format!("{USER}:{PASSWORD}"),
        "--header",
        "x-amz-content-sha256: UNSIGNED-PAYLOAD",
    ]);
    curl
}
