//! Renders a Machine's name from `spec.machineNaming.template`.

use capstan_api::generated_name::{self, suffix};
use capstan_gotemplate::{Dialect, Template};
use serde_json::json;

/// How the Machines of one kind of parent (a control plane or a MachineSet) are named.
pub struct Scheme {
    pub default_template: &'static str,
    /// The template variables whose `name` field is the parent's name.
    parents: &'static [&'static str],
}

pub const CONTROL_PLANE: Scheme = Scheme {
    default_template: "{{ .controlPlane.name }}-{{ .random }}",
    parents: &["controlPlane", "kubeadmControlPlane"],
};
pub const MACHINE_SET: Scheme =
    Scheme { default_template: "{{ .machineSet.name }}-{{ .random }}", parents: &["machineSet"] };

impl Scheme {
    /// Renders a name, with a random part that `seed` determines. The error says what is wrong with the template.
    pub fn render(
        &self,
        template: Option<&str>,
        cluster: &str,
        parent: &str,
        seed: u64,
    ) -> Result<String, String> {
        let template = Template::parse(template.unwrap_or(self.default_template), Dialect::Name)?;
        let render = |random: &str| {
            let mut data = json!({"cluster": {"name": cluster}, "random": random});
            for key in self.parents {
                data[key] = json!({"name": parent});
            }
            template.render(&data)
        };
        let random = suffix(seed);
        let name = render(&random)?;
        // Without the whole random part, names would collide too often.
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
