//! What the process uses, mostly from Linux's `/proc`.

use std::fs;

use super::scrape::Scrape;

/// The unit of times in `/proc`, whatever the kernel's own tick is.
const TICKS_PER_SECOND: f64 = 100.0;

pub(crate) fn measure(scrape: &mut Scrape) {
    let [stat, status, limits, system] = ["self/stat", "self/status", "self/limits", "stat"]
        .map(|file| fs::read_to_string(format!("/proc/{file}")).unwrap_or_default());
    // Numbered as in proc(5). Field 2 is the program's name, which may hold anything.
    let seconds = |field: usize| {
        let ticks = stat.rsplit_once(')')?.1.split_whitespace().nth(field - 3)?;
        Some(ticks.parse::<f64>().ok()? / TICKS_PER_SECOND)
    };
    let bytes = |name| number_after(&status, name).map(|kibibytes| kibibytes * 1024.0);

    if let Some((user, kernel)) = seconds(14).zip(seconds(15)) {
        scrape.counter("process_cpu_seconds", "Processor time used").add(&[], user + kernel);
    }
    let started = number_after(&system, "btime").zip(seconds(22)).map(|(boot, later)| boot + later);
    let open_files = fs::read_dir("/proc/self/fd").ok().map(|files| files.count() as f64);
    let runtime = tokio::runtime::Handle::try_current().ok();
    let tasks = runtime.map(|runtime| runtime.metrics().num_alive_tasks() as f64);
    for (name, help, value) in [
        ("process_start_time_seconds", "When the process started", started),
        ("process_resident_memory_bytes", "Memory in use", bytes("VmRSS:")),
        ("process_virtual_memory_bytes", "Address space in use", bytes("VmSize:")),
        ("capstan_tasks", "Asynchronous tasks", tasks),
        ("process_open_fds", "Open files and sockets", open_files),
        ("process_max_fds", "The limit on open files", number_after(&limits, "Max open files")),
    ] {
        if let Some(value) = value {
            scrape.gauge(name, help).add(&[], value);
        }
    }
}

fn number_after(text: &str, start_of_line: &str) -> Option<f64> {
    text.lines().find_map(|line| line.strip_prefix(start_of_line))?.split_whitespace().next()?.parse().ok()
}
