//! Machines' names, from `spec.machineNaming.template`.

use aws_lc_rs::digest::{SHA256, digest};

use super::Observed;
use crate::api::MetaExt;
use crate::api::names::annotation;

pub(crate) const DEFAULT_TEMPLATE: &str = "{{ .controlPlane.name }}-{{ .random }}";
/// Providers use the name as a host name and in labels.
const MAX_LENGTH: usize = 63;
const RANDOM_LENGTH: usize = 5;
/// Kubernetes' own choice for generated names: no vowels, so no words.
const ALPHABET: &[u8; 27] = b"bcdfghjklmnpqrstvwxz2456789";

pub(super) struct NextName<'a> {
    pub name: String,
    /// For the control plane's annotation, so that the name of a Machine that is later deleted is not given again.
    pub seed: Option<&'a str>,
}

/// The name only looks random: it follows from the UID of the Machine before. So a leader that was frozen in
/// mid-write and the leader that took over ask for the same Machine, and the server makes it once.
pub(super) fn next<'a>(observed: &'a Observed, cluster: &str) -> Result<NextName<'a>, String> {
    let (metadata, template) =
        (&observed.control_plane.metadata, &observed.control_plane.spec.machine_naming.template);
    let machines = observed.members.iter().map(|member| &member.machine).chain(&observed.other_machines);
    let mut unvisited: Vec<_> = machines.map(|machine| &machine.metadata).collect();
    let mut seed = metadata.annotation(annotation::NAME_SEED);
    loop {
        let hash = digest(&SHA256, format!("{}/{}", metadata.uid(), seed.unwrap_or_default()).as_bytes());
        let number = hash.as_ref().iter().take(8).fold(0, |number, byte| number << 8 | u64::from(*byte));
        let name = render(template.as_deref(), cluster, metadata.name(), number)?;
        match unvisited.iter().position(|machine| machine.name() == name) {
            Some(taken) => seed = Some(unvisited.swap_remove(taken).uid()),
            None => return Ok(NextName { name, seed }),
        }
    }
}

/// Of Go's template language, only variables are understood. The error says what is wrong with the template.
pub(crate) fn render(
    template: Option<&str>,
    cluster: &str,
    control_plane: &str,
    seed: u64,
) -> Result<String, String> {
    let digits = std::iter::successors(Some(seed), |rest| Some(rest / 27)).take(RANDOM_LENGTH);
    let random: String = digits.map(|rest| char::from(ALPHABET[(rest % 27) as usize])).collect();
    let (mut name, mut rest, mut is_random) = (String::new(), template.unwrap_or(DEFAULT_TEMPLATE), false);
    while let Some((text, tail)) = rest.split_once("{{") {
        let (action, tail) = tail.split_once("}}").ok_or("it has a {{ that is not closed")?;
        let (text, action) =
            action.strip_prefix("- ").map_or((text, action), |inner| (text.trim_end(), inner));
        let (action, tail) =
            action.strip_suffix(" -").map_or((action, tail), |inner| (inner, tail.trim_start()));
        is_random |= action.trim() == ".random";
        name += text;
        name += match action.trim() {
            ".cluster.name" => cluster,
            ".controlPlane.name" | ".kubeadmControlPlane.name" => control_plane,
            ".random" => &random,
            other => return Err(format!("{other:?} is not .cluster.name, .controlPlane.name or .random")),
        };
        rest = tail;
    }
    name += rest;
    if !is_random {
        return Err("it does not use {{ .random }}".to_owned());
    }
    if name.len() > MAX_LENGTH {
        name.truncate(name.floor_char_boundary(MAX_LENGTH - RANDOM_LENGTH));
        name += &random;
    }
    // The name is left out of the message, which would otherwise change with every pass.
    match name.split('.').all(is_dns_label) {
        true => Ok(name),
        false => Err("it does not give a lower-case DNS name".to_owned()),
    }
}

fn is_dns_label(text: &str) -> bool {
    let is_allowed = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit() || letter == '-';
    !text.is_empty() && !text.starts_with('-') && !text.ends_with('-') && text.chars().all(is_allowed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_are_filled_in_and_long_names_stay_random() {
        let long = "x".repeat(70);
        for (template, control_plane, name) in [
            (None, "cp", "cp-cbbbb".to_owned()),
            (
                Some("{{.cluster.name}}.{{ .kubeadmControlPlane.name }}{{.random}}"),
                "cp",
                "c.cpcbbbb".to_owned(),
            ),
            (Some("a- {{- .random -}}\n -z"), "cp", "a-cbbbb-z".to_owned()),
            (Some("{{ .controlPlane.name }}{{ .random }}-tail"), &long, format!("{}cbbbb", &long[..58])),
        ] {
            assert_eq!(render(template, "c", control_plane, 1), Ok(name));
        }
    }

    #[test]
    fn a_template_that_cannot_give_a_good_name_is_refused() {
        let wide = format!("a{}{{{{ .random }}}}", "é".repeat(40));
        for (template, problem) in [
            ("fixed", "does not use {{ .random }}"),
            ("{{ .random", "not closed"),
            ("{{ .random | upper }}", r#"".random | upper" is not"#),
            ("{{ .machineSet.name }}{{ .random }}", r#"".machineSet.name" is not"#),
            ("Big-{{ .random }}", "DNS name"),
            ("{{ .random }}-", "DNS name"),
            ("../{{ .random }}", "DNS name"),
            (&wide, "DNS name"),
        ] {
            let error = render(Some(template), "c", "cp", 1).unwrap_err();
            assert!(error.contains(problem), "{template}: {error}");
        }
    }
}
