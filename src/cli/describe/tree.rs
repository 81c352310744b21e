//! What is known of a cluster, ready to be shown. Its JSON form is `-o json`, so its keys and states are an interface.

use std::collections::HashMap;
use std::ops::Not;

use capstan_api::{Key, Time};
use serde::Serialize;

#[derive(Serialize)]
pub struct Report {
    pub namespace: String,
    pub blocking: Vec<Blocker>,
    pub cluster: Node,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub enum State {
    Ready,
    /// In service, and scaling or rolling out.
    Changing,
    NotReady,
    #[default]
    Unknown,
    Deleting,
    Missing,
    /// No CRD that can be used defines the kind.
    NotInstalled,
    Unreadable,
}

/// Why an object is in its state, and since when.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Account {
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

/// One object.
#[derive(Debug, Default, Serialize)]
pub struct Node {
    pub kind: String,
    /// Empty if the node stands for a whole kind that cannot be listed.
    pub name: String,
    pub state: State,
    #[serde(flatten)]
    pub account: Account,
    #[serde(skip_serializing_if = "Not::not")]
    pub paused: bool,
    #[serde(skip_serializing_if = "Not::not")]
    pub stale: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<Replicas>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub children: Vec<Node>,
    /// Whether its state only follows from another object's.
    #[serde(skip)]
    pub is_explained: bool,
    /// Its provider reports a failure, which no other object explains.
    #[serde(skip)]
    pub has_failed: bool,
    /// What holds it up whatever its state, such as a pause.
    #[serde(skip)]
    pub obstacles: Vec<Account>,
}

/// One cause, and the objects that have it.
#[derive(Serialize)]
pub struct Blocker {
    pub kind: String,
    /// The first has had it longest, and the account is that one's.
    pub names: Vec<String>,
    #[serde(flatten)]
    pub account: Account,
}

impl Account {
    pub fn new(reason: &str, message: impl Into<String>, since: Option<Time>) -> Self {
        Self { reason: reason.to_owned(), message: message.into(), since }
    }
}

impl Node {
    pub fn new(kind: &str, name: &str, state: State, account: Account) -> Self {
        Self { kind: kind.to_owned(), name: name.to_owned(), state, account, ..Self::default() }
    }

    /// Whether it and all below it are as they should be.
    pub fn is_well(&self) -> bool {
        self.state == State::Ready && !self.paused && !self.stale && self.children.iter().all(Self::is_well)
    }

    /// Whether it, or something below it, is in a state that could be why its parent is not ready. That the user
    /// cannot read an object says nothing of the object.
    pub fn has_trouble(&self) -> bool {
        !matches!(self.state, State::Ready | State::Unreadable) || self.children.iter().any(Self::has_trouble)
    }

    /// Puts the plain waits in this subtree down to a cause elsewhere. What is missing or being deleted still counts.
    pub fn excuse_waits(&mut self) {
        self.excuse(&|node| matches!(node.state, State::NotReady | State::Unknown | State::Changing));
    }

    pub fn excuse(&mut self, follows: &impl Fn(&Self) -> bool) {
        self.is_explained |= follows(self);
        self.children.iter_mut().for_each(|child| child.excuse(follows));
    }

    fn collect_causes<'a>(&'a self, causes: &mut Vec<(&'a Self, &'a Account)>) {
        let own =
            (self.has_failed || (self.state != State::Ready && !self.is_explained)).then_some(&self.account);
        causes.extend(self.obstacles.iter().chain(own).map(|account| (self, account)));
        self.children.iter().for_each(|child| child.collect_causes(causes));
    }
}

impl Report {
    pub fn new(key: &Key, cluster: Node) -> Self {
        let mut causes = Vec::new();
        cluster.collect_causes(&mut causes);
        let alike = group(causes, |&(node, account)| {
            (&node.kind, &account.reason, gist(&account.message, &node.name))
        });
        let blocking = alike.into_iter().filter_map(|mut causes| {
            causes.sort_by_key(|(_, account)| account.since.as_ref().map(|since| since.0));
            let (node, account) = *causes.first()?;
            let names = causes.iter().map(|(node, _)| node.name.clone()).filter(|name| !name.is_empty());
            Some(Blocker { kind: node.kind.clone(), names: names.collect(), account: account.clone() })
        });
        Self { namespace: key.namespace.clone(), blocking: blocking.collect(), cluster }
    }
}

/// A message without the words that differ between objects in the same trouble: names, IDs and addresses. Short
/// numbers stay, since they may be error codes.
fn gist<'a>(message: &'a str, name: &str) -> Vec<&'a str> {
    let is_particular = |word: &str| {
        word.split(|letter: char| !letter.is_alphanumeric() && letter != '-').any(|piece| piece == name)
            || (word.len() > 6 && word.contains(|letter: char| letter.is_ascii_digit()))
    };
    message.split_whitespace().filter(|word| !is_particular(word)).collect()
}

/// Items with equal keys, in order of first appearance.
pub fn group<T, K: Eq + std::hash::Hash>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<Vec<T>> {
    let mut places = HashMap::new();
    let mut groups: Vec<Vec<T>> = Vec::new();
    for item in items {
        let place = *places.entry(key(&item)).or_insert(groups.len());
        match groups.get_mut(place) {
            Some(group) => group.push(item),
            None => groups.push(vec![item]),
        }
    }
    groups
}
