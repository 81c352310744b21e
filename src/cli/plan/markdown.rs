//! Prints the report of `capstan plan` as Markdown, for a comment on a pull request.
//!
//! Text that comes from objects appears only in code blocks, where it cannot become markup or mention anyone.

use super::render::{self, Line};
use super::report::Report;
use crate::cli::text::{clip, sanitize};

/// GitHub refuses a comment of more than 65,536 characters.
const MAX_DETAIL_BYTES: usize = 50_000;
const MAX_PROBLEM_BYTES: usize = 10_000;
const MAX_ROLLOUT_BYTES: usize = 2_000;

const HEADING: &str = "### capstan plan\n";

pub(super) fn failure(error: &anyhow::Error) -> String {
    let cause = clip(&format!("{error:#}"), MAX_PROBLEM_BYTES / 8);
    format!("{HEADING}\n**There is no plan.**\n\n{}", code_block("text", [cause], MAX_PROBLEM_BYTES))
}

pub(super) fn text(report: &Report) -> String {
    let mut text = HEADING.to_owned();
    for headline in report.excess().into_iter().chain([render::total(report)]) {
        text += &format!("\n**{headline}**\n");
    }
    let errors = report
        .clusters
        .iter()
        .filter_map(|it| Some(format!("Error in {}/{}: {}", it.namespace, it.name, it.error.as_ref()?)));
    let warnings = report.warnings.iter().map(|warning| format!("Warning: {warning}"));
    let problems: Vec<String> = errors.chain(warnings).collect();
    if !problems.is_empty() {
        text += &format!("\n{}", code_block("text", problems, MAX_PROBLEM_BYTES));
    }
    let details = render::details(report);
    let rollouts = details.iter().filter(|line| line.sign == Some('!')).map(|line| line.text.clone());
    let rollouts = Vec::from_iter(rollouts);
    if !rollouts.is_empty() {
        text += &format!("\n{}", code_block("text", rollouts, MAX_ROLLOUT_BYTES));
    }
    if !details.is_empty() {
        let block = code_block("diff", details.iter().map(diff_line), MAX_DETAIL_BYTES);
        text += &format!("\n<details><summary>Changes</summary>\n\n{block}\n</details>\n");
    }
    text
}

/// A diff is highlighted by the first character of each line, so the sign goes before the indentation.
fn diff_line(line: &Line) -> String {
    format!("{} {}{}", line.sign.unwrap_or(' '), "  ".repeat(line.depth), line.text).trim_end().to_owned()
}

fn code_block(language: &str, lines: impl IntoIterator<Item = String>, max_bytes: usize) -> String {
    let (mut body, mut left_out) = (String::new(), 0_usize);
    for line in lines.into_iter().map(|line| sanitize(&line)) {
        if left_out == 0 && body.len() + line.len() < max_bytes {
            body += &format!("{line}\n");
        } else {
            left_out += 1;
        }
    }
    if left_out > 0 {
        body += &format!("… and {left_out} more lines, which capstan plan shows without -o markdown\n");
    }
    // Only a line that has nothing but backticks could end the block, if it has at least as many as the fence.
    let runs = body.lines().map(str::trim).filter(|line| line.chars().all(|letter| letter == '`'));
    let fence = "`".repeat(runs.map(str::len).max().unwrap_or_default().max(2) + 1);
    format!("{fence}{language}\n{body}{fence}\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_text_ends_a_code_block_and_a_long_one_is_cut() {
        let block =
            |lines: &[&str], max_bytes| code_block("", lines.iter().map(|it| (*it).to_owned()), max_bytes);
        assert_eq!(block(&["  ```", "a\n```"], 100), "````\n  ```\na ```\n````\n");
        assert_eq!(
            block(&["one", "a long line", "x"], 10),
            "```\none\n… and 2 more lines, which capstan plan shows without -o markdown\n```\n"
        );
    }
}
