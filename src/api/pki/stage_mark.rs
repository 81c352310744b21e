//! The annotation through which a CertificateRotation has Machines replaced.
//!
//! The rotation puts `ID/STAGE` on a control plane or a MachineDeployment, which copies it to each bootstrap object or MachineSet
//! that it creates from then on. So no clock has to say which Machines have the stage's certificates.

use crate::fleet::RotationStage;
use crate::names::annotation;
use crate::{MetaExt, ObjectMeta};

/// The name under which a rollout reports this cause, beside the fields that have changed.
pub const CERTIFICATES_FIELD: &str = "certificates";

pub fn stage_mark(rotation_id: &str, stage: RotationStage) -> String {
    format!("{rotation_id}/{stage:?}")
}

/// Whether the hosts of `part`, a bootstrap object or a MachineSet, lack the certificates that `mark` asks for.
pub fn lacks_certificates(mark: &str, part: &ObjectMeta) -> bool {
    let own = part.annotation(annotation::CERTIFICATES).unwrap_or_default();
    // Machines that the rotation never reached have the old certificates still.
    match mark.strip_suffix(&stage_mark("", RotationStage::UndoTrust)) {
        Some(rotation_id) if own.split('/').next() != Some(rotation_id) => false,
        _ => own != mark,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_stage_replaces_every_machine_but_a_revert_spares_those_that_were_never_reached() {
        for (mark, own, expected) in [
            ("a/Trust", None, true),
            ("a/Trust", Some("a/Trust"), false),
            ("a/Trust", Some("earlier/Trust"), true),
            ("a/Sign", Some("a/Trust"), true),
            // Its kubelet may have got a certificate from the new CA meanwhile.
            ("a/UndoSign", Some("a/Trust"), true),
            ("a/UndoTrust", Some("a/Trust"), true),
            ("a/UndoTrust", Some("a/UndoTrust"), false),
            ("a/UndoTrust", Some("earlier/Drop"), false),
            ("a/UndoTrust", None, false),
        ] {
            let mut part = ObjectMeta::default();
            own.into_iter().for_each(|own| part.set_annotation(annotation::CERTIFICATES, own));
            assert_eq!(lacks_certificates(mark, &part), expected, "{mark} and {own:?}");
        }
    }
}
