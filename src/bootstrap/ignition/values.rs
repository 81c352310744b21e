//! Validates and encodes single values of an Ignition config.
//!
//! Ignition refuses a whole config for one bad value, and reports that only on the host's console, so values are
//! checked here first. An error says what the value must be, and never quotes it.

use base64::prelude::{BASE64_STANDARD, Engine};

pub type Checked<T = ()> = Result<T, &'static str>;

/// The name of the file system that the host boots from.
pub const ROOT: &str = "root";
pub const FILE_MODE: u32 = 0o644;
pub const MAX_MODE: u32 = 0o7777;

pub fn require(holds: bool, problem: &'static str) -> Checked {
    if holds { Ok(()) } else { Err(problem) }
}

/// A `data:` URL with these bytes. It uses percent-encoding and not base64, so that a bootstrap token can be found in
/// the data by a plain search.
pub fn data_url(bytes: &[u8]) -> String {
    let mut url = String::from("data:,");
    for &byte in bytes {
        if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
            url.push(char::from(byte));
        } else {
            url.push_str(&format!("%{byte:02X}"));
        }
    }
    url
}

pub fn base64(text: &str) -> Checked<Vec<u8>> {
    BASE64_STANDARD.decode(text.split_whitespace().collect::<String>()).map_err(|_| "must be valid base64")
}

pub fn mode(text: &str) -> Checked<u32> {
    let mode = u32::from_str_radix(text.strip_prefix("0o").unwrap_or(text), 8).ok();
    mode.filter(|mode| *mode <= MAX_MODE).ok_or("must be an octal mode, such as 0640")
}

pub fn path(text: &str) -> Checked {
    require(text.starts_with('/'), "must be a full path, which starts with /")
}

/// Checks text that becomes one word of a settings file, or the name of a file.
pub fn word(text: &str) -> Checked {
    let is_separator =
        |character: char| character.is_whitespace() || character.is_control() || "/,".contains(character);
    require(!text.contains(is_separator), "must have no white space, comma or slash")
}

pub fn line(text: &str) -> Checked {
    require(!text.contains(char::is_control), "must be one line")
}

/// The longest label, in bytes, for a type of file system. It is an error if Ignition cannot make that type.
fn longest_label(format: &str) -> Checked<usize> {
    let limits = [("btrfs", 256), ("ext4", 16), ("swap", 15), ("vfat", 11), ("xfs", 12)];
    let limit = limits.iter().find(|(known, _)| *known == format).map(|(_, limit)| *limit);
    limit.ok_or("must be btrfs, ext4, swap, vfat or xfs")
}

pub fn format(text: &str) -> Checked {
    longest_label(text).map(drop)
}

pub fn label(text: &str, format: &str) -> Checked {
    let fits = longest_label(format).ok().is_none_or(|limit| text.len() <= limit);
    require(fits, "the label is too long for this type of file system")
}

pub fn url(text: &str) -> Checked {
    let (scheme, rest) = text.split_once(':').unwrap_or_default();
    let has_known_scheme = match scheme.to_ascii_lowercase().as_str() {
        "http" | "https" | "oem" | "s3" | "tftp" => true,
        "data" => rest.contains(',') && !rest.contains(' '),
        _ => false,
    };
    let has_valid_escapes = |path: &str| {
        let is_code = |code: &str| code.bytes().all(|digit| digit.is_ascii_hexdigit());
        path.split('%').skip(1).all(|after| after.get(..2).is_some_and(is_code))
    };
    require(
        has_known_scheme
            && rest.split('?').next().is_some_and(has_valid_escapes)
            && !text.contains(char::is_control),
        "must be a URL with the scheme data, http, https, oem, s3 or tftp",
    )
}

pub fn guid(text: &str) -> Checked {
    let is_hex = text.bytes().all(|digit| digit == b'-' || digit.is_ascii_hexdigit());
    require(is_hex && text.split('-').map(str::len).eq([8, 4, 4, 4, 12]), "must be a GUID")
}

/// Parses a size such as `2GiB` into MiB. Every unit is a power of 1024, with or without its `i`.
pub fn mebibytes(text: &str) -> Checked<u32> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let units = ["B", "KB", "MB", "GB", "TB", "PB"];
    let power = units.iter().position(|known| *known == unit.replace('i', "") || text == "0");
    let size = number.parse::<f64>().ok().zip(power).map(|(n, power)| n * 1024_f64.powi(power as i32 - 2));
    let whole = size.filter(|size| size.fract() == 0.0 && (0.0..=f64::from(u32::MAX)).contains(size));
    whole.map(|size| size as u32).ok_or("must be a whole number of MiB with a unit, such as 512MiB or 2GiB")
}

pub fn ends_in(name: &str, suffixes: &[&str]) -> bool {
    name.rsplit_once('.').is_some_and(|(_, suffix)| suffixes.contains(&suffix))
}

/// Checks the text of a systemd unit or drop-in. Lines before the first section are ignored.
pub fn unit_text(text: &str) -> Checked {
    let mut is_continued = false;
    for line in text.lines().skip_while(|line| !line.trim_start().starts_with('[')) {
        require(line.len() < 2048, "must have lines of under 2048 bytes")?;
        let trimmed = line.trim();
        let is_valid = match trimmed.chars().next() {
            Some('[') => trimmed.find(']') == Some(trimmed.len() - 1),
            None | Some('#' | ';') => true,
            Some(_) => trimmed.contains('='),
        };
        require(is_continued || is_valid, "must have a [section], a key=value or a comment on each line")?;
        is_continued = trimmed.ends_with('\\');
    }
    Ok(())
}
