mod budget;
mod policy;
mod snapshots;
mod waves;

use capstan_api::Timestamp;

fn time(text: &str) -> Timestamp {
    text.parse().unwrap()
}

fn decode<T: serde::de::DeserializeOwned>(value: serde_json::Value) -> T {
    serde_json::from_value(value).unwrap()
}
