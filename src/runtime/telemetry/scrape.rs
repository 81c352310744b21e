//! Series that are computed for each scrape. Nothing stores them, so they disappear with the object that they describe.
//!
//! They are written straight to text. A registry would hold several allocations for each of a fleet's 100,000 series.
//! That text would still be 20 MB, so it is kept compressed until it is sent.

use std::collections::BTreeMap;
use std::fmt::Write;

use capstan_meta::Timestamp;
use lz4_flex::block::{DecompressError, compress_prepend_size, decompress_size_prepended};

const BLOCK_BYTES: usize = 16 << 10;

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
    /// The earlier lines, compressed.
    blocks: Vec<Box<[u8]>>,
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
            blocks: Vec::new(),
            text: format!("# HELP {name} {help}.\n# TYPE {name} {type}\n"),
        })
    }

    /// The text in pieces, each of which is decompressed when it is asked for.
    pub(super) fn into_chunks(self) -> impl Iterator<Item = Result<Vec<u8>, DecompressError>> {
        self.0.into_values().flat_map(|Samples { blocks, text, .. }| {
            blocks.into_iter().map(|block| decompress_size_prepended(&block)).chain([Ok(text.into_bytes())])
        })
    }

    pub fn into_text(self) -> String {
        String::from_utf8_lossy(&Vec::from_iter(self.into_chunks().flatten().flatten())).into_owned()
    }
}

impl Samples {
    pub fn add(&mut self, labels: &[Label<'_>], value: impl Into<f64>) {
        let text = &mut self.text;
        text.push_str(&self.name);
        for (position, (name, value)) in labels.iter().enumerate() {
            text.extend([if position == 0 { "{" } else { "," }, name, "=\""]);
            // Hardly any value needs escapes, and replacing would copy each one three times.
            if value.bytes().any(|byte| matches!(byte, b'\\' | b'"' | b'\n')) {
                text.push_str(&value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"));
            } else {
                text.push_str(value);
            }
            text.push('"');
        }
        _ = writeln!(text, "{} {}", if labels.is_empty() { "" } else { "}" }, value.into());
        if text.len() >= BLOCK_BYTES {
            self.blocks.push(compress_prepend_size(text.as_bytes()).as_slice().into());
            text.clear();
        }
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

    #[test]
    fn a_large_metric_takes_little_memory_and_comes_out_whole() {
        let (mut scrape, mut expected) = (Scrape::default(), "# HELP a First.\n# TYPE a gauge\n".to_owned());
        for number in 0..20_000 {
            scrape
                .gauge("a", "First")
                .add(&[("namespace", "a-long-name-of-a-namespace"), ("name", &number.to_string())], 1);
            expected += &format!("a{{namespace=\"a-long-name-of-a-namespace\",name=\"{number}\"}} 1\n");
        }
        let Samples { blocks, text, .. } = &scrape.0["a"];
        assert!(blocks.concat().len() + text.capacity() < expected.len() / 5);
        assert!(scrape.into_text() == expected);
    }
}
