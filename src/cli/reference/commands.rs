//! The reference pages for the commands and for the manager's flags, from their definitions.

use clap::builder::StyledStr;
use clap::{Arg, Command};

use super::cell;

const MANAGER: &str = "run";

/// The file name and the text of each page.
pub(super) fn pages(mut root: Command) -> Vec<(String, String)> {
    root.build();
    let mut commands = "# Commands\n".to_owned();
    let mut flags = format!("# Flags of `capstan {MANAGER}`\n");
    for command in visible_subcommands(&root) {
        if command.get_name() == MANAGER {
            commands += &format!(
                "\n## capstan {MANAGER}\n\nRun the manager. [Its flags](flags.md) have a page of their own.\n"
            );
            flags += &format!("{}{}", paragraph(command.get_after_long_help()), arguments(command));
        } else {
            commands += &section(command);
        }
    }
    vec![("commands.md".to_owned(), commands), ("flags.md".to_owned(), flags)]
}

fn visible_subcommands(command: &Command) -> impl Iterator<Item = &Command> {
    command.get_subcommands().filter(|it| !it.is_hide_set() && it.get_name() != "help")
}

fn section(command: &Command) -> String {
    let usage = command.clone().render_usage().to_string();
    let mut text = format!("\n## {}\n", command.get_bin_name().unwrap_or_default());
    text += &paragraph(command.get_long_about().or(command.get_about()));
    text += &format!("\n```text\n{}\n```\n", usage.trim_start_matches("Usage: "));
    text += &arguments(command);
    text += &paragraph(command.get_after_help());
    text.extend(visible_subcommands(command).map(section));
    text
}

fn paragraph(text: Option<&StyledStr>) -> String {
    text.map(|text| format!("\n{}\n", sentence(text))).unwrap_or_default()
}

/// clap drops the full stop of a help text that has only one paragraph.
fn sentence(text: &StyledStr) -> String {
    format!("{}.", text.to_string().trim_end().trim_end_matches('.'))
}

fn arguments(command: &Command) -> String {
    let shown = command.get_arguments().filter(|it| !it.is_hide_set() && it.get_id() != "help");
    match String::from_iter(shown.map(row)) {
        rows if rows.is_empty() => rows,
        rows => format!("\n| Argument | Default | Meaning |\n|---|---|---|\n{rows}"),
    }
}

fn row(argument: &Arg) -> String {
    let short = argument.get_short().map(|letter| format!("`-{letter}`, ")).unwrap_or_default();
    let takes_value = argument.get_action().takes_values();
    let defaults = argument.get_default_values().iter().filter(|value| takes_value && !value.is_empty());
    let defaults = Vec::from_iter(defaults.map(|value| format!("`{}`", value.display()))).join(", ");
    let mut meaning = argument.get_long_help().or(argument.get_help()).map(sentence).unwrap_or_default();
    let choices =
        Vec::from_iter(argument.get_possible_values().iter().map(|it| format!("`{}`", it.get_name())));
    if takes_value && !choices.is_empty() && choices != ["`true`", "`false`"] {
        meaning += &format!(" The choices are {}.", choices.join(", "));
    }
    format!("| {short}`{argument}` | {defaults} | {} |\n", cell(&meaning))
}
