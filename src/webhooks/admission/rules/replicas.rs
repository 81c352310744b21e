//! Defaults `spec.replicas` of a MachineDeployment, MachineSet or MachinePool. A manifest leaves the field out when
//! something else, such as the autoscaler, manages it.

use capstan_api::names::annotation::{AUTOSCALER_MAX_SIZE, AUTOSCALER_MIN_SIZE};

use crate::admission::defaults::Defaults;
use crate::admission::field::Field;
use crate::admission::findings::Findings;

/// Removing the field from a manifest must not shrink the group. So the default is the `current` count, within the
/// autoscaler's range if there is one.
pub(super) fn default(group: &Field, current: Option<i64>, defaults: &mut Defaults) {
    let replicas = group.at("spec.replicas");
    if group.at("spec").is_set() && !replicas.is_set() {
        match autoscaler_range(group) {
            Ok(Some((min, max))) => defaults.set(&replicas, current.unwrap_or(min).clamp(min, max)),
            Ok(None) => defaults.set(&replicas, current.unwrap_or(1)),
            // `validate` reports the invalid annotation.
            Err(_) => {}
        }
    }
}

pub(super) fn validate(group: &Field, findings: &mut Findings) {
    if !group.at("spec.replicas").is_set()
        && let Err(annotation) = autoscaler_range(group)
    {
        findings.invalid(
            &annotation,
            "gives no default for spec.replicas: use whole numbers from 0, with the maximum not below the minimum",
        );
    }
}

/// The autoscaler's minimum and maximum size, if both annotations are set. The error is the invalid annotation.
fn autoscaler_range<'a>(group: &Field<'a>) -> Result<Option<(i64, i64)>, Field<'a>> {
    let [min, max] =
        [AUTOSCALER_MIN_SIZE, AUTOSCALER_MAX_SIZE].map(|key| group.at("metadata.annotations").key(key));
    if !min.is_set() || !max.is_set() {
        return Ok(None);
    }
    let size = |field: Field<'a>, floor: i64| {
        let size = field.text().and_then(|text| text.parse::<i32>().ok()).map(i64::from);
        size.filter(|size| *size >= floor).ok_or(field)
    };
    let min = size(min, 0)?;
    Ok(Some((min, size(max, min)?)))
}
