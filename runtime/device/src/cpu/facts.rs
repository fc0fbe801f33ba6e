//! What Linux says about the host.

use crate::{Info, Kind};
use std::fs;

pub fn info() -> Info {
    let name = field("/proc/cpuinfo", "model name").unwrap_or_else(|| "CPU".into());
    let l2 = fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index2/size").ok();
    Info {
        kind: Kind::Cpu,
        name,
        processors: rayon::current_num_threads() as u32,
        memory_bytes: memory_bytes(),
        l2_bytes: l2.as_deref().and_then(kibibytes).unwrap_or(1 << 20),
        driver: None,
        toolchain: format!("llvm-{}", tilewright_codegen::llvm_version().split('.').next().unwrap_or_default()),
    }
}

/// The machine's, or less in a container that has a limit.
fn memory_bytes() -> u64 {
    let limit = |path| fs::read_to_string(path).ok()?.trim().parse().ok();
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"].map(limit);
    let total = field("/proc/meminfo", "MemTotal").as_deref().and_then(kibibytes);
    limits.into_iter().chain([total]).flatten().min().unwrap_or(u64::MAX)
}

/// The value of the first `name: value` line.
fn field(path: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let (_, value) = text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name)?;
    Some(value.trim().to_owned())
}

/// The bytes of `2048K` or `16318480 kB`.
fn kibibytes(text: &str) -> Option<u64> {
    text.trim().trim_end_matches(['K', 'k', 'B', ' ']).parse::<u64>().ok().map(|count| count << 10)
}
