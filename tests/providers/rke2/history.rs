//! Every version of the objects of one kind, from a watch.

use std::fs::{self, File};
use std::path::PathBuf;

use serde_json::Value;

use crate::interop::site::Site;
use crate::interop::text;
use crate::support::Process;

pub struct History {
    watch: Process,
    file: PathBuf,
}

impl History {
    pub fn record(site: &Site, resource: &str) -> Self {
        let file = site.cluster.scratch.join(format!("{resource}.json"));
        let arguments = format!("get {resource} --all-namespaces --watch --output json");
        let mut command = site.command(site.cluster.bin_dir.join("kubectl"), &arguments);
        Self { watch: Process::spawn(command.stdout(File::create(&file).unwrap())), file }
    }

    pub fn versions(&mut self) -> Vec<Value> {
        self.watch.assert_running();
        let written = fs::read(&self.file).unwrap();
        // The last one may be half written.
        serde_json::Deserializer::from_slice(&written).into_iter().map_while(Result::ok).collect()
    }
}

/// All kinds are in one etcd, so this orders the writes to different objects too.
pub fn revision(object: &Value) -> u64 {
    text(&object["metadata"]["resourceVersion"]).parse().unwrap()
}
