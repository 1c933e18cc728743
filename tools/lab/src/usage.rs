//! A process's memory and CPU time, from Linux's `/proc`.

use std::time::Duration;

use anyhow::{Context, Result};

/// What a process has used so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    /// Resident memory now, in bytes.
    pub rss: u64,
    /// The part of `rss` that no file backs.
    pub anonymous: u64,
    /// The most that `rss` has been.
    pub peak_rss: u64,
    /// User and system time, of all threads.
    pub cpu: Duration,
}

impl Usage {
    pub(crate) fn of(pid: u32) -> Result<Self> {
        let read = |name: &str| {
            let path = format!("/proc/{pid}/{name}");
            std::fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))
        };
        let ticks_per_second = rustix::param::clock_ticks_per_second();
        let mut usage = Self::parse(&read("status")?, &read("stat")?, ticks_per_second)
            .with_context(|| format!("process {pid} has no memory figures; has it exited?"))?;
        // Ticks are too coarse for small work. The scheduler counts nanoseconds, but only for
        // threads that still live. Both err low, so the greater is the nearer.
        let threads = std::fs::read_dir(format!("/proc/{pid}/task"))?.flatten();
        let nanoseconds = threads.filter_map(|thread| {
            let figures = std::fs::read_to_string(thread.path().join("schedstat")).ok()?;
            figures.split(' ').next()?.parse::<u64>().ok()
        });
        usage.cpu = usage.cpu.max(Duration::from_nanos(nanoseconds.sum()));
        Ok(usage)
    }

    fn parse(status: &str, stat: &str, ticks_per_second: u64) -> Option<Self> {
        let bytes = |key: &str| {
            let value = status.lines().find_map(|line| line.strip_prefix(key))?;
            Some(value.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
        };
        // The program's name, in brackets, may hold spaces. utime and stime are 12th and 13th after it.
        let mut times = stat.rsplit_once(')')?.1.split_whitespace().skip(11);
        let ticks = times.next()?.parse::<u64>().ok()? + times.next()?.parse::<u64>().ok()?;
        Some(Self {
            rss: bytes("VmRSS:")?,
            anonymous: bytes("RssAnon:")?,
            peak_rss: bytes("VmHWM:")?,
            cpu: Duration::from_millis((ticks * 1000).checked_div(ticks_per_second)?),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_memory_and_both_kinds_of_cpu_time() {
        let status = "VmHWM:\t      30 kB\nVmRSS:\t      20 kB\nRssAnon:\t       5 kB\n";
        let stat = "7 (a (b) c) S 1 7 7 0 -1 4194304 90 0 0 0 120 30 9 9 20 0 1 0";
        let expected = Usage {
            rss: 20 << 10,
            anonymous: 5 << 10,
            peak_rss: 30 << 10,
            cpu: Duration::from_millis(1500),
        };
        assert_eq!(Usage::parse(status, stat, 100), Some(expected));
        assert_eq!(Usage::parse("State:\tZ (zombie)\n", stat, 100), None);
    }
}
