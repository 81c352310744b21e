//! Asks the server which objects have a label's value.
//!
//! A server may have to decode the namespace's whole collection to answer. Hundreds of such lists at once, as at the
//! end of a fleet's rollout, would all time out. So there is one at a time, for all who asked before it was sent.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};

use capstan_meta::{Kind, MetaExt, ObjectMeta};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::sync::OnceCell;

use super::entry::MetadataOnly;
use crate::client::{ApiClient, ApiError, Filter, METADATA_LIST, Pages};

/// Few objects match, so one page is nearly always enough.
const PAGE_SIZE: u32 = 1_000;

/// A kind, a namespace and a label.
type Scope = (Kind, String, &'static str);

#[derive(Default)]
pub(crate) struct BatchedLists {
    desks: Mutex<HashMap<Scope, Weak<Desk>>>,
}

#[derive(Default)]
struct Desk {
    /// The question that has not been sent yet.
    next: Mutex<Arc<Question>>,
    turn: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Question {
    values: Mutex<BTreeSet<String>>,
    answer: OnceCell<Vec<ObjectMeta>>,
}

impl BatchedLists {
    /// Their UIDs, as they were at some time after the call.
    pub(crate) async fn labelled(
        &self,
        client: &ApiClient,
        kind: &Kind,
        namespace: &str,
        label: &'static str,
        value: &str,
    ) -> Result<Vec<String>, ApiError> {
        #[derive(Deserialize)]
        struct List<'a> {
            #[serde(borrow)]
            items: Option<Vec<&'a RawValue>>,
        }
        // No label has such a value, and it would spoil the others' selector.
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
        let has_plain_ends = value.trim_matches(['-', '_', '.']) == value;
        if value.len() > 63 || !value.chars().all(is_plain) || !has_plain_ends {
            return Ok(Vec::new());
        }
        let list = |values: Vec<String>| async {
            let filter = Filter {
                labels: format!("{label} in ({})", { values }.join(",")),
                ..Filter::namespace(namespace)
            };
            let mut pages = Pages::new(client, kind, &filter, METADATA_LIST, PAGE_SIZE);
            let mut found: Vec<ObjectMeta> = Vec::new();
            while let Some(page) = pages.next().await? {
                for item in serde_json::from_str::<List<'_>>(&page)?.items.unwrap_or_default() {
                    let ObjectMeta { uid, mut labels, .. } =
                        serde_json::from_str::<MetadataOnly>(item.get())?.metadata;
                    labels.iter_mut().for_each(|labels| labels.retain(|key, _| key == label));
                    found.push(ObjectMeta { uid, labels, ..ObjectMeta::default() });
                }
            }
            Ok(found)
        };
        self.desk(kind, namespace, label).ask(label, value, list).await
    }

    fn desk(&self, kind: &Kind, namespace: &str, label: &'static str) -> Arc<Desk> {
        let mut desks = self.desks.lock();
        desks.retain(|_, desk| desk.strong_count() > 0);
        let held = desks.entry((kind.clone(), namespace.to_owned(), label)).or_default();
        let desk = held.upgrade().unwrap_or_default();
        *held = Arc::downgrade(&desk);
        desk
    }
}

impl Desk {
    async fn ask<Listing: Future<Output = Result<Vec<ObjectMeta>, ApiError>>>(
        &self,
        label: &str,
        value: &str,
        list: impl FnOnce(Vec<String>) -> Listing,
    ) -> Result<Vec<String>, ApiError> {
        let question = {
            let next = self.next.lock();
            next.values.lock().insert(value.to_owned());
            next.clone()
        };
        // If this fails or is dropped, another who waits for the same answer takes its place.
        let send = async || {
            let _turn = self.turn.lock().await;
            list(self.close(&question)).await
        };
        let found = question.answer.get_or_try_init(send).await?;
        Ok(found.iter().filter(|it| it.label(label) == Some(value)).map(|it| it.uid().to_owned()).collect())
    }

    fn close(&self, question: &Arc<Question>) -> Vec<String> {
        let mut next = self.next.lock();
        if Arc::ptr_eq(&next, question) {
            *next = Arc::default();
        }
        question.values.lock().iter().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn those_who_come_during_a_list_share_the_next_and_outlast_its_failure() {
        let (desk, sent) = (Desk::default(), Mutex::new(Vec::new()));
        let list = async |values: Vec<String>| {
            sent.lock().push(values.concat());
            tokio::time::sleep(Duration::from_secs(1)).await;
            let object = |value: &String| ObjectMeta {
                uid: Some(value.to_uppercase()),
                labels: Some([("label".to_owned(), value.clone())].into()),
                ..ObjectMeta::default()
            };
            if sent.lock().len() == 2 {
                Err(ApiError::TooLarge)
            } else {
                Ok(values.iter().map(object).collect())
            }
        };
        let answers =
            futures::future::join_all(["a", "b", "c", "a"].map(|value| desk.ask("label", value, list))).await;
        let answers = Vec::from_iter(answers.into_iter().map(|uids| uids.unwrap_or_default().concat()));
        assert_eq!(answers, ["A", "", "C", "A"]);
        assert_eq!(*sent.lock(), ["a", "abc", "abc"]);
    }
}
