//! What etcd says of itself, and the changes that a plan can ask of it.

use serde::Serialize;
use serde_json::json;

use crate::api::Kind;
use crate::runtime::Write;

/// Only names the writes, in logs and metrics.
const MEMBER: Kind = Kind::new("", "v3", "EtcdMember", "members");
pub const CONFIRM: &str = "confirm";
pub const MOVE_LEADER: &str = "move-leader";
pub const REMOVE: &str = "remove";
pub const ADD_PLACEHOLDER: &str = "add-placeholder";
pub const DISARM: &str = "disarm";
pub const CORRUPT: &str = "CORRUPT";
/// Marks the learner that has no host. Each member dials this on its own host, where nothing listens.
pub(super) const PLACEHOLDER_URL: &str = "https://127.0.0.1:1";
const PLACEHOLDER: &str = "placeholder";

/// From an etcd that has quorum.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Report {
    /// In order of ID, and without the placeholder.
    pub members: Vec<Member>,
    /// The ID of the learner that Capstan has added to keep any other out.
    pub placeholder: Option<u64>,
    pub leader: Option<u64>,
    /// Such as NOSPACE. etcd refuses writes while it has one.
    pub alarms: Vec<String>,
    /// The IDs that the alarm CORRUPT names: 0 if etcd cannot tell. An alarm outlasts its member's removal.
    pub corrupt: Vec<u64>,
    /// True of etcd before 3.4, and of imitations that give no version.
    pub lacks_learners: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Member {
    pub id: u64,
    /// Its Node's. Empty until it has started.
    pub name: String,
    pub is_learner: bool,
    pub health: Health,
    /// What went wrong. The wording varies, so it is not part of what is compared.
    #[serde(skip)]
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Health {
    /// It has answered a linearizable read. So it is in touch with a quorum, and has applied all that is committed.
    Serving,
    /// It answers, but not such a read.
    Stalled,
    /// It answers, but the alarm CORRUPT names it.
    Corrupt,
    Unreachable,
}

impl Member {
    pub fn is_healthy_voter(&self) -> bool {
        self.health == Health::Serving && !self.is_learner
    }

    /// Its name, or else its ID as etcdctl prints it.
    pub fn title(&self) -> String {
        if self.name.is_empty() { format!("{:x}", self.id) } else { self.name.clone() }
    }

    /// What keeps it from being a healthy voter.
    pub fn trouble(&self) -> Option<String> {
        let what = match self.health {
            _ if self.name.is_empty() => "has been added, and has not started".to_owned(),
            _ if self.is_learner => "is still a learner".to_owned(),
            Health::Serving => return None,
            Health::Stalled => format!("has not caught up with a quorum: {}", self.detail),
            Health::Corrupt => format!("has the alarm {CORRUPT}"),
            Health::Unreachable => format!("cannot be reached: {}", self.detail),
        };
        Some(format!("etcd member {} {what}", self.title()))
    }

    pub fn removal(&self) -> Write {
        Write::call(&MEMBER, &self.title(), REMOVE, json!(self.id))
    }

    pub fn promotion_to_leader(&self) -> Write {
        Write::call(&MEMBER, &self.title(), MOVE_LEADER, json!(self.id))
    }
}

impl Report {
    pub fn member_on(&self, node: &str) -> Option<&Member> {
        self.members.iter().find(|member| member.name == node)
    }

    /// Whether removing the member removes the corruption. etcd finds that by comparing hashes, so it is certain only
    /// if most voters agree. A corrupt leader blames all the others.
    pub fn is_surely_corrupt(&self, member: &Member) -> bool {
        let voters = self.members.iter().filter(|member| !member.is_learner).count();
        self.corrupt.contains(&member.id) && !self.corrupt.contains(&0) && 2 * self.corrupt.len() < voters
    }

    /// Disarms the alarm CORRUPT of a member that has been removed.
    pub fn disarming(&self) -> Option<Write> {
        let is_gone = |id: &&u64| **id != 0 && self.members.iter().all(|member| member.id != **id);
        let id = self.corrupt.iter().find(is_gone)?;
        Some(Write::call(&MEMBER, &format!("{id:x}"), DISARM, json!(id)))
    }

    pub fn placeholder_addition() -> Write {
        Write::call(&MEMBER, PLACEHOLDER, ADD_PLACEHOLDER, json!(null))
    }

    pub fn placeholder_removal(&self) -> Option<Write> {
        Some(Write::call(&MEMBER, PLACEHOLDER, REMOVE, json!(self.placeholder?)))
    }

    /// Asks every member again, and stops the plan unless they say the same. It goes before whatever rests on this.
    pub fn confirmation(&self) -> Write {
        Write::call(&MEMBER, "", CONFIRM, json!(self))
    }
}
