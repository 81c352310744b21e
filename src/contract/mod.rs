//! Typed views of provider objects, for contracts v1beta1 and v1beta2. No I/O.
