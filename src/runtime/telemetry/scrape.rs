//! Series that are computed for each scrape. Nothing stores them, so they disappear with the object that they describe.
//!
//! They are written straight to text. A registry would hold several allocations for each of a fleet's 100,000 series.

use std::collections::BTreeMap;
use std::fmt::Write;

use capstan_meta::Timestamp;

pub trait Source: Send + Sync {
    /// Reads memory only: a scrape must cause no request.
    fn measure(&self, scrape: &mut Scrape);
}

pub type Label<'a> = (&'static str, &'a str);

#[derive(Default)]
pub struct Scrape(BTreeMap<String, Samples>);

/// The series of one metric, which the text format requires to be adjacent.
pub struct Samples {
    name: String,
    text: String,
}

impl Scrape {
    pub fn gauge(&mut self, name: &str, help: &str) -> &mut Samples {
        self.family(name, help, "gauge", "")
    }

    /// Give `name` without the suffix `_total`.
    pub fn counter(&mut self, name: &str, help: &str) -> &mut Samples {
        self.family(name, help, "counter", "_total")
    }

    /// More than one source adds to this.
    pub fn certificate_expiries(&mut self) -> &mut Samples {
        self.gauge("capstan_cluster_certificate_expiration_timestamp_seconds", "When it expires")
    }

    fn family(&mut self, name: &str, help: &str, r#type: &str, suffix: &str) -> &mut Samples {
        self.0.entry(name.to_owned()).or_insert_with(|| Samples {
            name: format!("{name}{suffix}"),
            text: format!("# HELP {name} {help}.\n# TYPE {name} {type}\n"),
        })
    }

    pub fn into_text(self) -> String {
        self.0.into_values().map(|samples| samples.text).collect()
    }
}

impl Samples {
    pub fn add(&mut self, labels: &[Label<'_>], value: impl Into<f64>) {
        let text = &mut self.text;
        text.push_str(&self.name);
        for (position, (name, value)) in labels.iter().enumerate() {
            text.extend([if position == 0 { "{" } else { "," }, name, "=\""]);
            for character in value.chars() {
                match character {
                    '\\' | '"' => text.extend(['\\', character]),
                    '\n' => text.push_str("\\n"),
                    _ => text.push(character),
                }
            }
            text.push('"');
        }
        _ = writeln!(text, "{} {}", if labels.is_empty() { "" } else { "}" }, value.into());
    }

    pub fn add_count(&mut self, labels: &[Label<'_>], count: usize) {
        self.add(labels, count as f64);
    }

    pub fn add_time(&mut self, labels: &[Label<'_>], time: Timestamp) {
        self.add(labels, time.as_second() as f64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn series_are_grouped_by_metric_and_their_labels_stay_text() {
        let mut scrape = Scrape::default();
        scrape.gauge("a", "First").add(&[("x", "\"} 1\nb\\"), ("y", "é")], true);
        scrape.counter("b", "Second").add(&[], 0.5);
        scrape.gauge("a", "First").add_time(&[("x", "")], Timestamp::from_second(1_800_000_000).unwrap());
        let expected = r#"# HELP a First.
# TYPE a gauge
a{x="\"} 1\nb\\",y="é"} 1
a{x=""} 1800000000
# HELP b Second.
# TYPE b counter
b_total 0.5
"#;
        assert_eq!(scrape.into_text(), expected);
    }
}
