//! Machines' names, from `spec.machineNaming.template`.

use std::collections::HashSet;

use serde_json::json;

use crate::api::generated_name::{self, seed, suffix};
use crate::api::names::annotation;
use crate::api::{Key, Machine, MachineNaming, MetaExt, ObjectMeta};
use crate::runtime::{Hold, WaitingFor};
use crate::topology::template::{Dialect, Template};

/// The naming templates of one kind of parent.
pub(crate) struct Scheme {
    pub default_template: &'static str,
    /// The variables whose `name` is the parent's.
    parents: &'static [&'static str],
}

pub(crate) const CONTROL_PLANE: Scheme = Scheme {
    default_template: "{{ .controlPlane.name }}-{{ .random }}",
    parents: &["controlPlane", "kubeadmControlPlane"],
};
pub(crate) const MACHINE_SET: Scheme =
    Scheme { default_template: "{{ .machineSet.name }}-{{ .random }}", parents: &["machineSet"] };

pub(crate) struct Names {
    pub free: Vec<Key>,
    /// How many names of the parent's sequence are behind it.
    used: u64,
}

impl Names {
    /// So that the name of a Machine that is later deleted is not given again.
    pub(crate) fn record(&self, parent: &mut ObjectMeta) {
        if self.used > 0 {
            parent.set_annotation(annotation::NAME_SEED, &self.used.to_string());
        }
    }
}

impl Scheme {
    /// Names only look random: they are a sequence that follows from the parent's UID. So a leader that was frozen in
    /// mid-write and the leader that took over ask for the same Machine, and the server makes it once.
    pub(crate) fn next<'a>(
        &self,
        naming: &MachineNaming,
        cluster: &str,
        parent: &ObjectMeta,
        machines: impl Iterator<Item = &'a Machine>,
        count: usize,
    ) -> Result<Names, Hold> {
        let mut taken: HashSet<String> = machines.map(|machine| machine.metadata.name().to_owned()).collect();
        let name_at = |position: u64| {
            let seed = seed(&format!("{}/{position}", parent.uid()));
            self.render(naming.template.as_deref(), cluster, parent.name(), seed).map_err(|problem| {
                Hold::new(WaitingFor::ValidSpec, format!("spec.machineNaming.template is refused: {problem}"))
            })
        };
        let mut used: u64 =
            parent.annotation(annotation::NAME_SEED).and_then(|text| text.parse().ok()).unwrap_or(0);
        while taken.contains(&name_at(used)?) {
            used = used.wrapping_add(1);
        }
        let (mut free, mut position) = (Vec::new(), used);
        while free.len() < count {
            let name = name_at(position)?;
            if taken.insert(name.clone()) {
                free.push(parent.key().sibling(name));
            }
            position = position.wrapping_add(1);
        }
        Ok(Names { free, used })
    }

    /// The error says what is wrong with the template.
    pub(crate) fn render(
        &self,
        template: Option<&str>,
        cluster: &str,
        parent: &str,
        seed: u64,
    ) -> Result<String, String> {
        let template = Template::parse(template.unwrap_or(self.default_template), Dialect::Name)?;
        let render = |random: &str| {
            let mut data = json!({"cluster": {"name": cluster}, "random": random});
            self.parents.iter().for_each(|key| data[key] = json!({"name": parent}));
            template.render(&data)
        };
        let random = suffix(seed);
        let name = render(&random)?;
        // Else there would be too few names to go round.
        if !name.contains(&random) || !render("random")?.contains("random") {
            return Err("it does not use {{ .random }}".to_owned());
        }
        generated_name::fit(name, &random)
    }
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
            (Some(r#"{{ printf "%.3s" .controlPlane.name }}{{ .random }}"#), "planes", "placbbbb".to_owned()),
            (Some("a- {{- .random -}}\n -z"), "cp", "a-cbbbb-z".to_owned()),
            (Some("{{ .controlPlane.name }}{{ .random }}-tail"), &long, format!("{}cbbbb", &long[..58])),
        ] {
            assert_eq!(CONTROL_PLANE.render(template, "c", control_plane, 1), Ok(name));
        }
    }

    #[test]
    fn a_template_that_cannot_give_a_good_name_is_refused() {
        let wide = format!("a{}{{{{ .random }}}}", "é".repeat(40));
        for (template, problem) in [
            ("fixed", "does not use {{ .random }}"),
            ("{{ slice .random 0 1 }}", "does not use {{ .random }}"),
            ("{{ .random", "not closed"),
            ("{{ .random | upper }}", "upper"),
            ("{{ .machineSet.name }}{{ .random }}", "machineSet"),
            ("Big-{{ .random }}", "DNS name"),
            ("{{ .random }}-", "DNS name"),
            ("../{{ .random }}", "DNS name"),
            (&wide, "DNS name"),
        ] {
            let error = CONTROL_PLANE.render(Some(template), "c", "cp", 1).unwrap_err();
            assert!(error.contains(problem), "{template}: {error}");
        }
    }
}
