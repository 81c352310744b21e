//! The count of a MachineDeployment, MachineSet or MachinePool whose manifest leaves it to something else.

use capstan_api::names::annotation::{AUTOSCALER_MAX_SIZE, AUTOSCALER_MIN_SIZE};

use super::defaults::Defaults;
use super::field::Field;
use super::findings::Findings;

/// Taking the field out of a manifest must not shrink the group, so it keeps its `current` count.
pub(super) fn default(group: &Field, current: Option<i64>, defaults: &mut Defaults) {
    let replicas = group.at("spec.replicas");
    if group.at("spec").is_set() && !replicas.is_set() {
        match autoscaler_range(group) {
            Ok(Some((min, max))) => defaults.set(&replicas, current.unwrap_or(min).clamp(min, max)),
            Ok(None) => defaults.set(&replicas, current.unwrap_or(1)),
            // Validation says why.
            Err(_) => {}
        }
    }
}

pub(super) fn validate(group: &Field, found: &mut Findings) {
    if let (false, Err(annotation)) = (group.at("spec.replicas").is_set(), autoscaler_range(group)) {
        found.invalid(
            &annotation,
            "gives no default for spec.replicas: use whole numbers from 0, with the maximum not below the minimum",
        );
    }
}

/// The least and the greatest size, if the autoscaler has both, or else the annotation that is at fault.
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
