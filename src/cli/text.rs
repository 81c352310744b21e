//! Makes text from objects safe to print, and fits it to a width in terminal cells.

use capstan_api::Timestamp;
use console::measure_text_width as width;

/// Characters that a terminal acts on, or that reorder the text around them.
fn is_unsafe_to_print(letter: char) -> bool {
    letter.is_control()
        || matches!(letter, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape(text: &str, needs_escape: impl Fn(char) -> bool) -> String {
    let mut escaped = String::with_capacity(text.len());
    for letter in text.chars() {
        if needs_escape(letter) {
            escaped.push_str(&format!("\\u{:04x}", u32::from(letter)));
        } else {
            escaped.push(letter);
        }
    }
    escaped
}

/// Makes text safe to print as one line: tabs and line feeds become spaces, and other control characters are escaped.
pub fn sanitize(text: &str) -> String {
    escape(&text.replace(['\t', '\n'], " "), is_unsafe_to_print)
}

/// Escapes the control characters that the JSON serializer leaves alone: DEL, C1 controls and direction marks. The JSON
/// value stays the same.
pub fn sanitize_json(json: &str) -> String {
    escape(json, |letter| letter != '\n' && is_unsafe_to_print(letter))
}

pub fn clip(text: &str, cells: usize) -> String {
    if width(text) <= cells {
        text.to_owned()
    } else {
        console::truncate_str(text, cells, "…").into_owned()
    }
}

/// Wraps a message into sanitized lines of at most `cells` terminal cells. Its own line breaks and indentation are
/// kept.
pub fn wrap(message: &str, cells: usize) -> Vec<String> {
    let mut lines = Vec::new();
    for paragraph in message.lines().filter(|line| !line.trim().is_empty()).map(sanitize) {
        let mut line = String::new();
        for word in paragraph.split_inclusive(' ') {
            if width(&line) + width(word.trim_end()) > cells && !line.trim().is_empty() {
                lines.push(std::mem::take(&mut line));
            }
            for letter in word.chars() {
                line.push(letter);
                if letter != ' ' && width(&line) > cells {
                    line.pop();
                    lines.push(std::mem::replace(&mut line, letter.to_string()));
                }
            }
        }
        lines.push(line);
    }
    lines.iter().map(|line| line.trim_end().to_owned()).collect()
}

/// Formats an age, such as "45s", "3m20s", "5h2m" or "12d". If the local clock is behind the server's, the age is "0s".
pub fn age(since: Timestamp, now: Timestamp) -> String {
    let seconds = (now.as_second() - since.as_second()).max(0);
    let (minutes, hours) = (seconds / 60, seconds / 3_600);
    match seconds {
        ..60 => format!("{seconds}s"),
        60..600 => format!("{minutes}m{}s", seconds % 60),
        600..3_600 => format!("{minutes}m"),
        3_600..172_800 => format!("{hours}h{}m", minutes % 60),
        _ => format!("{}d", hours / 24),
    }
}

/// "1 Machine" or "2 Machines".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
