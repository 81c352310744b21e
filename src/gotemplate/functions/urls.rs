//! Sprig's `urlParse` and `urlJoin`. The `url` crate follows browsers, which rewrite hosts, ports and paths, while Go
//! keeps each part as it is written.

use std::net::Ipv6Addr;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, percent_encode};

use super::call::Parameter::{Dict, Text};
use super::call::{Call, Function, fixed};
use crate::Result;
use crate::bounds::{Buffer, check_size, join};
use crate::value::{Bytes, MapOf, Value};

pub const FUNCTIONS: &[Function] = &[fixed("urlParse", &[Text], parse), fixed("urlJoin", &[Dict], assemble)];

// The bytes that each part of a URL escapes.
const IN_USER: &AsciiSet = &allowing(NON_ALPHANUMERIC, b"-._~$&+,;=");
const IN_PATH: &AsciiSet = &allowing(IN_USER, b"/:@");
const IN_FRAGMENT: &AsciiSet = &allowing(IN_PATH, b"?!()*");
const IN_HOST: &AsciiSet = &allowing(IN_USER, b"!'()*:[]<>\"");

const fn allowing(set: &AsciiSet, bytes: &[u8]) -> AsciiSet {
    match bytes {
        [] => set.union(AsciiSet::EMPTY),
        [first, rest @ ..] => allowing(set, rest).remove(*first),
    }
}

/// The parts of a URL as they are written, with their escapes.
#[derive(Default)]
struct Written<'a> {
    scheme: &'a str,
    /// What follows the scheme, if that does not start with a slash.
    opaque: &'a str,
    user: Option<&'a str>,
    host: &'a str,
    path: &'a str,
    query: &'a str,
    fragment: &'a str,
}

impl<'a> Written<'a> {
    fn split(text: &'a str) -> Option<Self> {
        let (text, fragment) = text.split_once('#').unwrap_or((text, ""));
        if text.contains(|character: char| character.is_ascii_control()) {
            return None;
        }
        let (text, query) = text.split_once('?').unwrap_or((text, ""));
        let (scheme, path) = match text.split_once(':') {
            Some((scheme, rest)) if !scheme.contains('/') => is_scheme(scheme).then_some((scheme, rest))?,
            _ => ("", text),
        };
        let mut url = Self { scheme, query, fragment, ..Self::default() };
        match path.strip_prefix("//") {
            Some(rest) if !scheme.is_empty() || !rest.starts_with('/') => {
                (url.host, url.path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
                if let Some((user, host)) = url.host.rsplit_once('@') {
                    (url.user, url.host) = (Some(user), host);
                }
            }
            _ if !scheme.is_empty() && !path.starts_with('/') => url.opaque = path,
            _ => url.path = path,
        }
        Some(url)
    }
}

/// The values of the dict that `urlParse` gives, or `None` if the URL is invalid.
fn parts(text: &str) -> Option<[(&'static str, Vec<u8>); 8]> {
    let url = Written::split(text)?;
    let scheme = url.scheme.to_ascii_lowercase();
    let (hostname, host) = read_host(url.host, &scheme)?;
    Some([
        ("scheme", scheme.into()),
        ("opaque", url.opaque.into()),
        ("userinfo", read_user(url.user.unwrap_or_default())?.into()),
        ("host", host),
        ("hostname", hostname),
        ("path", decode(url.path)?),
        ("query", url.query.into()),
        ("fragment", decode(url.fragment)?),
    ])
}

fn parse(call: &Call) -> Result<Value> {
    let text = call.text(0)?;
    // The parts are copies, and escaping can triple one.
    call.budget.spend_bytes(3 * text.len())?;
    let entries = parts(text).ok_or("the URL is invalid")?;
    check_size(entries.iter().map(|(_, part)| part.len()).max().unwrap_or(0))?;
    Ok(Value::map(MapOf::Any, entries.map(|(key, part)| (key.as_bytes().into(), Value::string(part))).into()))
}

fn is_scheme(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphabetic())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte))
}

/// The byte that each `%` stands for, or `None` for one that two hexadecimal digits do not follow.
fn escapes(text: &str) -> impl Iterator<Item = Option<u8>> {
    let digit = |after: &str, position: usize| char::from(*after.as_bytes().get(position)?).to_digit(16);
    text.split('%').skip(1).map(move |after| Some((digit(after, 0)? * 16 + digit(after, 1)?) as u8))
}

fn decode(text: &str) -> Option<Vec<u8>> {
    escapes(text).all(|byte| byte.is_some()).then(|| percent_decode(text.as_bytes()).collect())
}

/// A user's name and password, with the escapes that Go would choose.
fn read_user(text: &str) -> Option<String> {
    if !text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~!$&'()*+,;=:%@".contains(&byte)) {
        return None;
    }
    let words = text.splitn(2, ':').map(|word| Some(percent_encode(&decode(word)?, IN_USER).to_string()));
    Some(words.collect::<Option<Vec<String>>>()?.join(":"))
}

/// Returns the host without its port and brackets, and then with them.
fn read_host(text: &str, scheme: &str) -> Option<(Vec<u8>, Vec<u8>)> {
    let (name, port, brackets) = match text.strip_prefix('[') {
        Some(rest) => {
            let (address, port) = rest.rsplit_once(']')?;
            (read_address(address)?, port, ["[", "]"])
        }
        None => {
            // Other schemes may list several hosts, each with a port.
            let colon = if ["http", "https"].contains(&scheme) { text.find(':') } else { text.rfind(':') };
            let (name, port) = text.split_at(colon.unwrap_or(text.len()));
            (decode_host(name, |byte| !byte.is_ascii())?, port, ["", ""])
        }
    };
    let digits = if port.is_empty() { port } else { port.strip_prefix(':')? };
    let whole = [brackets[0].as_bytes(), &name, brackets[1].as_bytes(), port.as_bytes()].concat();
    digits.bytes().all(|digit| digit.is_ascii_digit()).then_some((name, whole))
}

/// An IPv6 address, which may have a zone after an escaped `%`.
fn read_address(text: &str) -> Option<Vec<u8>> {
    let (address, zone) = text.split_at(text.find("%25").unwrap_or(text.len()));
    address.parse::<Ipv6Addr>().ok().filter(|_| zone != "%25")?;
    Some([address.into(), decode_host(zone, |byte| byte == b' ' || is_plain_in_host(byte))?].concat())
}

fn is_plain_in_host(byte: u8) -> bool {
    percent_encode(&[byte], IN_HOST).all(|written| written.len() == 1)
}

fn decode_host(text: &str, may_be_escaped: fn(u8) -> bool) -> Option<Vec<u8>> {
    let is_allowed = |byte: u8| byte == b'%' || !byte.is_ascii() || byte != b'[' && is_plain_in_host(byte);
    let is_valid = text.bytes().all(is_allowed)
        && escapes(text).all(|byte| byte.is_some_and(|byte| byte == b'%' || may_be_escaped(byte)));
    decode(text).filter(|_| is_valid)
}

fn assemble(call: &Call) -> Result<Value> {
    let part = |key: &str| match call.dict(0)?.get(key.as_bytes()) {
        None => Ok(Bytes::default()),
        Some(Value::String(text)) => call.budget.spend_bytes(text.len()).map(|()| text),
        Some(other) => Err(format!("{key} must be string, not {}", other.type_name())),
    };
    let (scheme, opaque, host, path) = (part("scheme")?, part("opaque")?, part("host")?, part("path")?);
    let (user, query, fragment) = (user_to_write(&part("userinfo")?)?, part("query")?, part("fragment")?);
    let written_path = if *path == *b"*" { path.to_vec() } else { encode(&path, IN_PATH)? };

    let mut url = Buffer::default();
    if !scheme.is_empty() {
        url.push(&scheme)?;
        url.push(":")?;
    }
    if !opaque.is_empty() {
        url.push(opaque)?;
    } else {
        if user.is_some() || !host.is_empty() || !scheme.is_empty() && !path.is_empty() {
            url.push("//")?;
            url.push(user.map(|user| user + "@").unwrap_or_default())?;
            url.push(encode(&host, IN_HOST)?)?;
            if !host.is_empty() && path.first().is_some_and(|first| *first != b'/') {
                url.push("/")?;
            }
        } else if path.iter().find(|byte| b":/".contains(byte)) == Some(&b':') {
            // Otherwise the start of the path would be read as a scheme.
            url.push("./")?;
        }
        url.push(written_path)?;
    }
    for (mark, text) in [("?", query.to_vec()), ("#", encode(&fragment, IN_FRAGMENT)?)] {
        if !text.is_empty() {
            url.push(mark)?;
            url.push(text)?;
        }
    }
    Ok(Value::string(url.into_bytes()))
}

fn encode(bytes: &[u8], set: &'static AsciiSet) -> Result<Vec<u8>> {
    join(percent_encode(bytes, set), b"")
}

/// Sprig reads `userinfo` as a part of a whole URL, so a `/`, `?` or `#` in it ends the host early and drops the user.
fn user_to_write(given: &[u8]) -> Result<Option<String>> {
    const INVALID: &str = "userinfo is invalid";
    if given.is_empty() {
        return Ok(None);
    }
    let url = format!("any://{}@any", str::from_utf8(given).map_err(|_| "userinfo is not UTF-8")?);
    parts(&url).ok_or(INVALID)?;
    Ok(Written::split(&url).and_then(|url| read_user(url.user?)))
}
