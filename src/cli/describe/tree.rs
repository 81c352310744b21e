//! The tree of a cluster's objects, and the root causes found in it. `-o json` prints these types, so their field names
//! and states are a public interface.

use std::collections::HashMap;
use std::ops::Not;

use capstan_api::{Key, Time};
use serde::Serialize;

#[derive(Serialize)]
pub struct Report {
    pub namespace: String,
    pub blocking: Vec<Blocker>,
    pub cluster: TreeNode,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub enum State {
    Ready,
    /// The object is ready, and is scaling or rolling out.
    Changing,
    NotReady,
    #[default]
    Unknown,
    Deleting,
    Missing,
    /// No usable CRD defines the kind.
    NotInstalled,
    Unreadable,
}

/// Why an object is in its state, and since when.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Explanation {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Time>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Replicas {
    pub ready: i32,
    pub desired: i32,
}

/// One object in the tree.
#[derive(Debug, Default, Serialize)]
pub struct TreeNode {
    pub kind: String,
    /// Empty if the node stands for a whole kind that cannot be listed.
    pub name: String,
    pub state: State,
    #[serde(flatten)]
    pub explanation: Explanation,
    #[serde(skip_serializing_if = "Not::not")]
    pub paused: bool,
    #[serde(skip_serializing_if = "Not::not")]
    pub stale: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<Replicas>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub children: Vec<TreeNode>,
    /// Whether the state is only a consequence of another object's, so that it is not listed as a cause.
    #[serde(skip)]
    pub is_explained: bool,
    /// Whether the provider reports a terminal failure. That is always listed as a cause.
    #[serde(skip)]
    pub has_failed: bool,
    /// What blocks the object whatever its state, such as a pause. These are always listed as causes.
    #[serde(skip)]
    pub obstacles: Vec<Explanation>,
}

/// One cause, and the objects that have it.
#[derive(Serialize)]
pub struct Blocker {
    pub kind: String,
    /// The object that has had the cause for longest comes first, and `explanation` is that object's.
    pub names: Vec<String>,
    #[serde(flatten)]
    pub explanation: Explanation,
}

impl Explanation {
    pub fn new(reason: &str, message: impl Into<String>, since: Option<Time>) -> Self {
        Self { reason: reason.to_owned(), message: message.into(), since }
    }
}

impl TreeNode {
    pub fn new(kind: &str, name: &str, state: State, explanation: Explanation) -> Self {
        Self { kind: kind.to_owned(), name: name.to_owned(), state, explanation, ..Self::default() }
    }

    /// Whether this object and all its descendants are ready, not paused and up to date.
    pub fn is_healthy(&self) -> bool {
        self.state == State::Ready
            && !self.paused
            && !self.stale
            && self.children.iter().all(Self::is_healthy)
    }

    /// Whether this object or a descendant is in a state that could be why the parent is not ready. `Unreadable` does
    /// not count: a user's lack of access says nothing about the object.
    pub fn has_problem(&self) -> bool {
        !matches!(self.state, State::Ready | State::Unreadable) || self.children.iter().any(Self::has_problem)
    }

    /// Marks the objects in this subtree that are merely waiting as explained by a cause elsewhere. Objects that are
    /// missing or being deleted remain causes.
    pub fn mark_waits_explained(&mut self) {
        self.mark_explained(&|node| matches!(node.state, State::NotReady | State::Unknown | State::Changing));
    }

    /// Marks the objects in this subtree for which `is_consequence` is true as explained by a cause elsewhere.
    pub fn mark_explained(&mut self, is_consequence: &impl Fn(&Self) -> bool) {
        self.is_explained |= is_consequence(self);
        self.children.iter_mut().for_each(|child| child.mark_explained(is_consequence));
    }

    fn collect_causes<'a>(&'a self, causes: &mut Vec<(&'a Self, &'a Explanation)>) {
        let own = (self.has_failed || (self.state != State::Ready && !self.is_explained))
            .then_some(&self.explanation);
        causes.extend(self.obstacles.iter().chain(own).map(|explanation| (self, explanation)));
        self.children.iter().for_each(|child| child.collect_causes(causes));
    }
}

impl Report {
    pub fn new(key: &Key, cluster: TreeNode) -> Self {
        let mut causes = Vec::new();
        cluster.collect_causes(&mut causes);
        let alike = group(causes, |&(node, explanation)| {
            (&node.kind, &explanation.reason, common_words(&explanation.message, &node.name))
        });
        let blocking = alike.into_iter().filter_map(|mut causes| {
            causes.sort_by_key(|(_, explanation)| explanation.since.as_ref().map(|since| since.0));
            let (node, explanation) = *causes.first()?;
            let names = causes.iter().map(|(node, _)| node.name.clone()).filter(|name| !name.is_empty());
            Some(Blocker {
                kind: node.kind.clone(),
                names: names.collect(),
                explanation: explanation.clone(),
            })
        });
        Self { namespace: key.namespace.clone(), blocking: blocking.collect(), cluster }
    }
}

/// The words of a message, without those that differ between objects with the same problem: names, IDs and addresses.
/// Short numbers stay, since they may be error codes.
fn common_words<'a>(message: &'a str, name: &str) -> Vec<&'a str> {
    let is_object_specific = |word: &str| {
        word.split(|letter: char| !letter.is_alphanumeric() && letter != '-').any(|piece| piece == name)
            || (word.len() > 6 && word.contains(|letter: char| letter.is_ascii_digit()))
    };
    message.split_whitespace().filter(|word| !is_object_specific(word)).collect()
}

/// Groups the items that have equal keys. The groups are in order of first appearance.
pub fn group<T, K: Eq + std::hash::Hash>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<Vec<T>> {
    let mut indexes = HashMap::new();
    let mut groups: Vec<Vec<T>> = Vec::new();
    for item in items {
        let index = *indexes.entry(key(&item)).or_insert(groups.len());
        match groups.get_mut(index) {
            Some(group) => group.push(item),
            None => groups.push(vec![item]),
        }
    }
    groups
}
