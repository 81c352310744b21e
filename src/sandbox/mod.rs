//! A local management cluster and the Local provider.
