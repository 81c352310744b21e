//! Every state that some objects pass through.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Child;

use serde_json::Value;

use crate::support::eventually;
use crate::support::scratch::Scratch;

/// Objects by name.
pub type State = BTreeMap<String, Value>;

/// A list, and a watch from that list's version.
pub struct Recording<'a> {
    scratch: &'a Scratch,
    kubeconfig: &'a Path,
    query: &'a str,
    pub first: State,
    events: PathBuf,
    kubectl: Child,
}

impl<'a> Recording<'a> {
    pub fn start(scratch: &'a Scratch, kubeconfig: &'a Path, query: &'a str) -> Self {
        let (first, version) = list(scratch, kubeconfig, query);
        let (events, path): (File, _) =
            tempfile::NamedTempFile::new_in(&scratch.root).unwrap().keep().unwrap();
        let watch = format!("get --raw {query}&watch=true&resourceVersion={version}");
        let kubectl = scratch.kubectl_command(kubeconfig, &watch).stdout(events).spawn().unwrap();
        Self { scratch, kubeconfig, query, first, events: path, kubectl }
    }

    /// The version at which the last of the first objects was deleted. Call [`Self::history`] before it.
    pub fn end_of_the_first(&self) -> u64 {
        let events = fs::read_to_string(&self.events).unwrap();
        let events = events.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let ends = events.filter(|event| {
            event["type"] == "DELETED" && self.first.contains_key(&entry(&event["object"]).0)
        });
        ends.map(|event| revision(&event["object"])).max().unwrap()
    }

    /// Every state from the first to the present one.
    pub fn history(&self) -> Vec<State> {
        eventually(|| {
            let mut history = vec![self.first.clone()];
            let events = fs::read_to_string(&self.events).unwrap();
            for line in events.split_inclusive('\n').filter(|line| line.ends_with('\n')) {
                let event: Value = serde_json::from_str(line).unwrap();
                assert_ne!(event["type"], "ERROR", "{event}");
                let (mut state, (name, object)) = (history.last().unwrap().clone(), entry(&event["object"]));
                match event["type"] == "DELETED" {
                    true => state.remove(&name),
                    false => state.insert(name, object),
                };
                history.push(state);
            }
            let is_current = history.last() == Some(&list(self.scratch, self.kubeconfig, self.query).0);
            is_current.then_some(history).ok_or(format!("the watch of {} to catch up", self.query))
        })
    }
}

impl Drop for Recording<'_> {
    fn drop(&mut self) {
        self.kubectl.kill().and_then(|()| self.kubectl.wait()).ok();
    }
}

pub fn list(scratch: &Scratch, kubeconfig: &Path, query: &str) -> (State, String) {
    let list: Value =
        serde_json::from_str(&scratch.kubectl(kubeconfig, &format!("get --raw {query}"))).unwrap();
    let state = list["items"].as_array().unwrap().iter().map(entry).collect();
    (state, list["metadata"]["resourceVersion"].as_str().unwrap().to_owned())
}

/// What a list and a watch both say of an object.
fn entry(object: &Value) -> (String, Value) {
    let mut object = object.clone();
    object.as_object_mut().unwrap().retain(|key, _| key != "kind" && key != "apiVersion");
    object["metadata"]["managedFields"].take();
    (object["metadata"]["name"].as_str().unwrap().to_owned(), object)
}

pub fn revision(object: &Value) -> u64 {
    object["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
}
