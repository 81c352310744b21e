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

/// From an etcd that has quorum.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Report {
    /// In order of ID.
    pub members: Vec<Member>,
    pub leader: Option<u64>,
    /// Such as NOSPACE. etcd refuses writes while it has one.
    pub alarms: Vec<String>,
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

    /// Asks every member again, and stops the plan unless they say the same. It goes before whatever rests on this.
    pub fn confirmation(&self) -> Write {
        Write::call(&MEMBER, "", CONFIRM, json!(self))
    }
}
