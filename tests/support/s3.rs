//! A real S3 server, MinIO, on a loopback address of its own.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::{Process, eventually, tool};

pub const BUCKET: &str = "snapshots";
pub const USER: &str = "capstan";
pub const PASSWORD: &str = "password-of-the-store";

pub struct S3 {
    address: SocketAddr,
    process: Option<Process>,
    dir: TempDir,
}

impl S3 {
    /// It is down until [`Self::start`].
    pub fn new() -> Self {
        let host =
            Ipv4Addr::new(127, rand::random_range(64..128), rand::random(), rand::random_range(1..255));
        Self { address: (host, 9000).into(), process: None, dir: TempDir::new().unwrap() }
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address)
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
