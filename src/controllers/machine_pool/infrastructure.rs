//! Takes ownership of a MachinePool's infrastructure object, which manages all of its hosts.

use capstan_runtime::Write;

use super::Observed;
use crate::shared::external;

pub(super) fn adopt(observed: &Observed) -> Option<Write> {
    let pool = &*observed.pool;
    external::adopt(observed.infra_pool()?, &pool.spec.cluster_name, |metadata| external::own(pool, metadata))
}
