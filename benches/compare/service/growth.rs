//! kvatlas alone, as its fleet grows and as time passes.

use std::time::Duration;

use anyhow::Result;
use serde_json::Value;

use super::engines::{Engines, verify};
use super::indexer::Service;
use super::process::{MIB, Programs};
use crate::requests::Requests;
use crate::results::{Results, print_head, print_row};
use crate::workload::Workload;

pub fn scale(programs: &Programs, requests: &Requests, results: &mut Results) -> Result<()> {
    let medians = results.medians(&[(64, 8.0), (1024, 1.0)], |&(workers, measured_turnovers)| {
        let (mut service, mut workload) =
            (Service::kvatlas(&programs.kvatlas, "")?, Workload::new(requests, workers));
        let mut engines = Engines::join(&mut service, workers)?;
        engines.play(&mut service, &mut workload, 1.5)?;
        let before = service.process.cpu_time()?;
        let blocks = engines.play(&mut service, &mut workload, 1.5 + measured_turnovers)?;
        let [all, kernel] =
            service.process.cpu_time()?.since(before).map(|seconds| seconds / blocks as f64 * 1e9);
        verify(&mut service, &workload)?;
        Ok([
            workload.held_blocks() as f64 / 1e6,
            all,
            kernel,
            service.process.resident_bytes()? / MIB,
            service.process.threads()?,
        ])
    })?;
    print_head("Scale", &["64 workers", "1,024 workers", "Ratio"]);
    let names = [
        "million blocks held",
        "ingest, CPU ns per block stored or removed",
        "of that, in the kernel",
        "resident MiB",
        "threads",
    ];
    for (at, name) in names.into_iter().enumerate() {
        let (small, large) = (medians[0][at], medians[1][at]);
        print_row(name, &[small, large], &format!(" {:.2}× |", large / small));
    }
    Ok(())
}

/// An hour in which each of 64 workers replaces its whole cache once a minute.
pub fn churn(programs: &Programs, requests: &Requests) -> Result<()> {
    let (mut service, mut workload) = (Service::kvatlas(&programs.kvatlas, "")?, Workload::new(requests, 64));
    let mut resident = vec![service.process.resident_bytes()? / MIB];
    let mut engines = Engines::join(&mut service, 64)?;
    for turnovers in [5.0, 20.0, 40.0, 60.0] {
        engines.play(&mut service, &mut workload, turnovers)?;
        resident.push(service.process.resident_bytes()? / MIB);
    }
    verify(&mut service, &workload)?;
    for worker in 0..64 {
        service.call("DELETE", &format!("/v1/workers/{worker}"), &Value::Null)?;
    }
    std::thread::sleep(Duration::from_secs(3));
    resident.push(service.process.resident_bytes()? / MIB);
    print_head("Churn", &["At start", "5 turnovers", "20", "40", "60", "3 s after all workers left"]);
    print_row("resident MiB", &resident, "");
    Ok(())
}
