//! Capstan creates, upgrades, heals and deletes Kubernetes clusters through Cluster API's resources.
//!
//! This crate is the command line. `docs/contributing/architecture.md` describes the others.

mod cli;

/// With glibc's allocator, a third of the manager's CPU time went to allocation.
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod allocator {
    #[global_allocator]
    static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

    /// jemalloc reads its settings from this symbol, so every way of building the program gets the same ones. One arena,
    /// small thread caches and a short decay return freed memory soon, however many cores the host has.
    #[expect(unsafe_code, reason = "jemalloc declares this weak symbol as a pointer to a C string")]
    #[unsafe(export_name = "_rjem_malloc_conf")]
    #[used]
    static SETTINGS: &u8 = &b"narenas:1,tcache_max:4096,dirty_decay_ms:1000\0"[0];
}

fn main() -> std::process::ExitCode {
    cli::main()
}
