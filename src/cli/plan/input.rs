//! Reads objects from files, folders and standard input, as kubectl does.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use capstan_gotemplate::yaml::manifests;
use serde_json::Value;

const MAX_FILE_BYTES: u64 = 32 << 20;
const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

pub(super) struct Document {
    /// Where the object was read from, for error messages.
    pub source: String,
    pub object: Value,
}

pub(super) fn read(paths: &[PathBuf], is_recursive: bool) -> Result<Vec<Document>> {
    let mut files = Vec::new();
    for path in paths {
        if path.is_dir() {
            list(path, is_recursive, &mut files).with_context(|| path.display().to_string())?;
        } else {
            files.push(path.clone());
        }
    }
    let mut documents = Vec::new();
    for file in files {
        let source =
            if file == Path::new("-") { "standard input".to_owned() } else { file.display().to_string() };
        let objects = load(&file).and_then(|text| parse(&text)).with_context(|| source.clone())?;
        documents.extend(objects.into_iter().map(|object| Document { source: source.clone(), object }));
    }
    ensure!(!documents.is_empty(), "no objects were given");
    Ok(documents)
}

/// Adds the manifests in `folder` to `files`, sorted by name. Symbolic links to folders are not followed, so this
/// cannot loop.
fn list(folder: &Path, is_recursive: bool, files: &mut Vec<PathBuf>) -> io::Result<()> {
    let mut entries = fs::read_dir(folder)?.collect::<io::Result<Vec<fs::DirEntry>>>()?;
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        let path = entry.path();
        if !entry.file_type()?.is_dir() {
            let is_manifest =
                EXTENSIONS.iter().any(|known| path.extension().is_some_and(|own| own == *known));
            if is_manifest {
                files.push(path);
            }
        } else if is_recursive {
            list(&path, is_recursive, files)?;
        }
    }
    Ok(())
}

fn load(file: &Path) -> Result<String> {
    let reader: Box<dyn Read> =
        if file == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(file)?) };
    let mut bytes = Vec::new();
    let size = reader.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(size as u64 <= MAX_FILE_BYTES, "it is over {} MiB", MAX_FILE_BYTES >> 20);
    String::from_utf8(bytes).ok().context("it is not UTF-8 text: save it as UTF-8")
}

fn parse(text: &str) -> Result<Vec<Value>> {
    let mut objects = Vec::new();
    let read = manifests::each_document(text, |document| {
        let found = manifests::objects_in(document)?;
        let are_named = found.iter().all(|object| object["metadata"]["name"].is_string());
        objects.extend(found);
        if are_named { Ok(()) } else { Err("has no metadata.name".to_owned()) }
    });
    read.map(|()| objects).map_err(anyhow::Error::msg)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const CLEAN: &str = "apiVersion: v1\nkind: A\nmetadata: {name: a}\nspec:\n  mode: 0644\n  on: yes\n  text: |\n    one\n    two\n";

    #[test]
    fn the_way_a_file_was_saved_changes_nothing() {
        let expected = parse(CLEAN).unwrap();
        assert_eq!(expected[0]["spec"], json!({"mode": 420, "true": true, "text": "one\ntwo\n"}));
        let list = json!({"apiVersion": "v1", "kind": "List", "items": expected}).to_string();
        for saved in [
            CLEAN.replace('\n', "\r\n"),
            format!("# none\n---\n{CLEAN}").replace('\n', "\r").trim_end().to_owned(),
            format!("\u{feff}{CLEAN}"),
            format!("---\n# none\n---\n{CLEAN}---\n"),
            list,
        ] {
            assert_eq!(parse(&saved).unwrap(), expected, "{saved:?}");
        }
    }

    #[test]
    fn a_file_is_read_up_to_the_size_limit_and_refused_past_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(32 << 20).unwrap();
        assert_eq!(load(file.path()).unwrap().len(), 32 << 20);
        file.as_file().set_len((32 << 20) + 1).unwrap();
        assert_eq!(load(file.path()).unwrap_err().to_string(), "it is over 32 MiB");
    }

    #[test]
    fn what_is_no_object_is_named_by_its_place() {
        let error = parse(&format!("{CLEAN}---\nkind: B\n")).unwrap_err();
        assert_eq!(error.to_string(), "document 2 has no apiVersion");
        for (rest, message) in [
            (
                "---\na: b: c\n",
                "line 11: invalid YAML at column 5: mapping values are not allowed in this context",
            ),
            ("---\na:\n\tb: c\n", "line 12: invalid YAML at column 1: a tab is used as indentation"),
            ("---\na: b\n\tc: d\n", "line 12: invalid YAML at column 1: a tab is used as indentation"),
            ("---\na: []\n  \t\n\nc: d\n", "line 12: invalid YAML at column 3: a tab is used as indentation"),
            ("---\na: |\n\tb\n", "line 12: invalid YAML at column 1: a tab is used as indentation"),
            ("---\na: \"b\n", "line 11: invalid YAML at column 4: unclosed quote"),
            (
                "---\na: @b\n",
                "line 11: invalid YAML at column 4: a value that starts with this character needs quotes",
            ),
            ("--- a: b\n", "line 10: only a comment may follow ---"),
        ] {
            assert_eq!(parse(&format!("{CLEAN}{rest}")).unwrap_err().to_string(), message);
        }
    }
}
