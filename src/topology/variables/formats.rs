//! The string formats that the API server checks in a custom resource.

use std::net::{IpAddr, Ipv6Addr};

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_gotemplate::regex_dialect::translate;
use k8s_openapi::jiff::civil::Date;
use regex::Regex;

use super::compile_cache::{CompileCache, Compiled};

const DNS_LABEL: &str = "[a-z0-9]([-a-z0-9]*[a-z0-9])?";

/// Whether `text` has this format. As in Kubernetes, an unknown format allows any text.
pub(super) fn allows(format: &str, text: &str) -> bool {
    let is = |source: &str| matches(source, text);
    let uuid = |version: &str, variant: &str| {
        is(&format!("(?i)H{{8}}-?H{{4}}-?{version}H{{3}}-?{variant}H{{3}}-?H{{12}}").replace('H', "[0-9a-f]"))
    };
    match format.replace('-', "").as_str() {
        "bsonobjectid" => is("[0-9a-fA-F]{24}"),
        "byte" => !text.is_empty() && BASE64_STANDARD.decode(text).is_ok(),
        "cidr" => is_cidr(text),
        "creditcard" => is_card_number(text),
        "date" => is_date(text),
        "datetime" => text.split_once(['T', 't']).is_some_and(|(date, time)| is_date(date) && is_time(time)),
        "duration" => duration_seconds(text).is_some(),
        "email" => is(&r#"([^<>@]*<A>|\s*A\s*)"#.replace('A', r#"(W(\.W)*|"[^"]+")@W(\.W)*"#).replace('W', r#"[^\s()<>\[\]:;@\\,."]+"#)),
        "hexcolor" => is("#?([0-9a-fA-F]{3}){1,2}"),
        "hostname" => is_hostname(text),
        "ipv4" => text.contains('.') && address(text).is_some(),
        "ipv6" => text.parse::<Ipv6Addr>().is_ok(),
        "isbn" => is_isbn10(text) || is_isbn13(text),
        "isbn10" => is_isbn10(text),
        "isbn13" => is_isbn13(text),
        "k8slongname" => text.len() <= 253 && is(&format!(r"{DNS_LABEL}(\.{DNS_LABEL})*")),
        "k8sshortname" => text.len() <= 63 && is(DNS_LABEL),
        "mac" => is_mac(text),
        "rgbcolor" => is(&r"rgb\(N,N,N\)".replace('N', r"\s*(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)\s*")),
        "ssn" => is(r"\d{3}[- ]\d{2}[- ]\d{4}"),
        "uri" => is_uri(text),
        "uuid" => uuid("H", "H"),
        "uuid3" => uuid("3", "H"),
        "uuid4" => uuid("4", "[89ab]"),
        "uuid5" => uuid("5", "[89ab]"),
        _ => true,
    }
}

/// Compiles outside the step budget. It is only for the patterns in this file, which are few and small.
fn compile(source: &str) -> Compiled<Regex> {
    static COMPILED: CompileCache<Regex> = CompileCache::new();
    COMPILED.get(source, || {
        let translated = translate(source).ok_or("Go's syntax does not allow it")?;
        Ok((Regex::new(&translated).map_err(|error| error.to_string())?, 0))
    })
}

fn matches(source: &str, text: &str) -> bool {
    compile(&format!("^(?:{source})$")).is_ok_and(|pattern| pattern.is_match(text))
}

/// Parses an IP address. Unlike Rust, Kubernetes accepts leading zeros in an IPv4 address.
fn address(text: &str) -> Option<IpAddr> {
    let octets: Option<Vec<u8>> = text.split('.').map(digits).collect();
    let dotted = octets.and_then(|octets| <[u8; 4]>::try_from(octets).ok());
    dotted.map(IpAddr::from).or_else(|| text.parse().ok())
}

fn digits(text: &str) -> Option<u8> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

fn is_cidr(text: &str) -> bool {
    let parsed = text.split_once('/').and_then(|(host, length)| address(host).zip(digits(length)));
    parsed.is_some_and(|(address, bits)| bits <= if address.is_ipv4() { 32 } else { 128 })
}

fn is_mac(text: &str) -> bool {
    [(':', 2), ('-', 2), ('.', 4)].into_iter().any(|(separator, width)| {
        let is_group = |group: &str| group.len() == width && group.chars().all(|it| it.is_ascii_hexdigit());
        text.split(separator).all(is_group) && [12, 16, 40].contains(&(text.split(separator).count() * width))
    })
}

fn is_hostname(text: &str) -> bool {
    let is_label = |label: &str| {
        let is_allowed = |letter: char| letter.is_alphanumeric() || letter == '-';
        (1..=63).contains(&label.len()) && label.trim_matches('-') == label && label.chars().all(is_allowed)
    };
    let is_top_level = |label: &str| label.len() > 1 && label.chars().all(char::is_alphabetic);
    text.len() <= 255
        && text.split('.').all(is_label)
        && text.rsplit_once('.').is_none_or(|(_, last)| is_top_level(last))
}

/// Whether the text could be the target of an HTTP request: an absolute URI, or an absolute path.
fn is_uri(text: &str) -> bool {
    const AUTHORITY: &str = r"//([^/?\s]*@)?(\[[^\]/]+\]|[^/?:@\s\[\]{}|\\^`#]*)(:\d*)?([/?].*)?";
    let before_query = text.split('?').next().unwrap_or_default();
    let is_escape =
        |rest: &str| rest.get(..2).is_some_and(|code| code.chars().all(|it| it.is_ascii_hexdigit()));
    !text.contains(|letter: char| letter.is_ascii_control())
        && before_query.split('%').skip(1).all(is_escape)
        && matches(&format!(r"\*|/.*|[a-zA-Z][a-zA-Z0-9+.-]*:({AUTHORITY}|/?([^/].*)?)"), text)
}

fn is_date(text: &str) -> bool {
    matches(r"\d{4}-\d\d-\d\d", text) && text.parse::<Date>().is_ok()
}

fn is_time(text: &str) -> bool {
    matches(r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?([zZ]|[+-]\d\d:\d\d)", text)
}

/// Parses a duration in Go's form, such as `1h30m`, or with longer units, such as `3 days`.
pub(super) fn duration_seconds(text: &str) -> Option<f64> {
    const UNITS: [(&[&str], &str, f64); 8] = [
        (&["ns"], "nano", 1e-9),
        (&["us", "µs", "μs"], "micro", 1e-6),
        (&["ms"], "milli", 1e-3),
        (&["s"], "sec", 1.0),
        (&["m"], "min", 60.0),
        (&["h", "hr"], "hour", 3600.0),
        (&["d"], "day", 86_400.0),
        (&["w", "wk"], "week", 604_800.0),
    ];
    let term = compile(r"(\d*\.?\d+)\s*([A-Za-zµμ]+)").ok()?;
    let terms = term.captures_iter(text).filter_map(|found| {
        let (_, [amount, unit]) = found.extract();
        let unit = unit.to_lowercase();
        let (.., seconds) =
            UNITS.iter().find(|(short, long, _)| short.contains(&&*unit) || unit.starts_with(long))?;
        Some(amount.parse::<f64>().ok()? * seconds)
    });
    let total = terms.reduce(|sum, term| sum + term).or((text == "0").then_some(0.0))?;
    Some(if text.starts_with('-') { -total } else { total })
}

/// Sums `weigh(position, digit)` over the digits. The last digit has position 0, and `X` stands for 10.
fn checksum(text: &str, weigh: fn(u32, u32) -> u32) -> u32 {
    let digits = text.chars().rev().map(|digit| digit.to_digit(10).unwrap_or(10));
    (0..).zip(digits).map(|(place, digit)| weigh(place, digit)).sum()
}

fn is_isbn10(text: &str) -> bool {
    let text = text.replace([' ', '-'], "");
    matches(r"\d{9}[\dX]", &text) && checksum(&text, |place, digit| (place + 1) * digit).is_multiple_of(11)
}

fn is_isbn13(text: &str) -> bool {
    let text = text.replace([' ', '-'], "");
    matches(r"\d{13}", &text)
        && checksum(&text, |place, digit| (1 + place % 2 * 2) * digit).is_multiple_of(10)
}

fn is_card_number(text: &str) -> bool {
    let text = text.replace(|letter: char| !letter.is_ascii_digit(), "");
    let luhn = |place: u32, digit: u32| if place % 2 == 1 { digit * 2 % 10 + digit / 5 } else { digit };
    matches(r"[1-6]\d{12,15}", &text) && checksum(&text, luhn).is_multiple_of(10)
}
