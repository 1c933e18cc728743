//! The `process_*` metrics, as Prometheus's Go client has them on Linux.

use std::fmt;

use procfs::process::{Limit, LimitValue, Process};
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{MetricType, counter::ConstCounter, gauge::ConstGauge},
};

/// Reads `/proc` at each scrape. What can't be read is left out.
#[derive(Debug)]
pub(super) struct ProcessMetrics;

impl Collector for ProcessMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let Ok((stat, process)) = Process::myself().and_then(|it| Ok((it.stat()?, it))) else {
            return Ok(());
        };
        let seconds = |ticks: u64| ticks as f64 / procfs::ticks_per_second() as f64;
        let help = "User and system CPU time";
        let cpu =
            encoder.encode_descriptor("process_cpu_seconds", help, None, MetricType::Counter)?;
        ConstCounter::new(seconds(stat.utime + stat.stime)).encode(cpu)?;

        let limits = process.limits().ok();
        let soft = |limit: &Limit| match limit.soft_limit {
            LimitValue::Value(value) => value as f64,
            LimitValue::Unlimited => u64::MAX as f64,
        };
        let booted = procfs::boot_time_secs().ok();
        for (name, help, value) in [
            (
                "process_open_fds",
                "Open file descriptors",
                process.fd_count().ok().map(|count| count as f64),
            ),
            (
                "process_max_fds",
                "The limit on open file descriptors",
                limits.as_ref().map(|it| soft(&it.max_open_files)),
            ),
            (
                "process_virtual_memory_bytes",
                "Virtual memory",
                Some(stat.vsize as f64),
            ),
            (
                "process_virtual_memory_max_bytes",
                "The limit on virtual memory",
                limits.as_ref().map(|it| soft(&it.max_address_space)),
            ),
            (
                "process_resident_memory_bytes",
                "Resident memory",
                Some((stat.rss * procfs::page_size()) as f64),
            ),
            (
                "process_start_time_seconds",
                "When the process started, in Unix time",
                booted.map(|at| at as f64 + seconds(stat.starttime)),
            ),
        ] {
            if let Some(value) = value {
                let gauge = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
                ConstGauge::new(value).encode(gauge)?;
            }
        }
        Ok(())
    }
}
