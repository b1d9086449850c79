//! Where a batch is hashed.

use tracing::{info, warn};

use crate::cuda::Gpu;
use crate::{Chains, GpuError};

/// A chain takes one thread, which is far slower than a core, so a GPU needs very many to pay.
const GPU_MIN_CHAINS: usize = 1024;
const GPU_MIN_BLOCKS: usize = 16_384;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum BackendChoice {
    Auto,
    Cpu,
    Gpu,
}

pub struct Backend {
    choice: BackendChoice,
    gpu: Option<Gpu>,
    has_said_why: bool,
    /// Blocks hashed on each.
    pub cpu_blocks: u64,
    pub gpu_blocks: u64,
    /// After one, the CPU does all the work.
    pub device_errors: u64,
}

impl Backend {
    /// `Auto` opens a GPU only for the first batch that is large enough, since its context is costly.
    pub fn new(choice: BackendChoice) -> Result<Self, GpuError> {
        let gpu = (choice == BackendChoice::Gpu).then(Gpu::open).transpose()?;
        if let Some(gpu) = &gpu {
            info!(device = gpu.name, "hashing on the GPU, as asked");
        }
        Ok(Self { choice, gpu, has_said_why: false, cpu_blocks: 0, gpu_blocks: 0, device_errors: 0 })
    }

    pub fn hash(&mut self, batch: &mut Chains) {
        let is_large = batch.chain_count() >= GPU_MIN_CHAINS && batch.block_count() >= GPU_MIN_BLOCKS;
        if self.choice == BackendChoice::Auto {
            self.decide(is_large);
        }
        if let Some(gpu) = self.gpu.as_mut().filter(|_| is_large || self.choice == BackendChoice::Gpu) {
            match gpu.hash(batch) {
                Ok(()) => return self.gpu_blocks += batch.block_count() as u64,
                Err(error) => warn!(%error, "the GPU failed; hashing on the CPU from now on"),
            }
            (self.choice, self.gpu, self.device_errors) = (BackendChoice::Cpu, None, self.device_errors + 1);
        }
        batch.hash_on_cpu();
        self.cpu_blocks += batch.block_count() as u64;
    }

    fn decide(&mut self, is_large: bool) {
        if is_large && self.gpu.is_none() {
            match Gpu::open() {
                Ok(gpu) => {
                    info!(device = gpu.name, "hashing large batches on the GPU");
                    self.gpu = Some(gpu);
                }
                Err(cause) => {
                    info!(%cause, "hashing on the CPU, since no GPU is usable");
                    self.choice = BackendChoice::Cpu;
                }
            }
        } else if !is_large && !std::mem::replace(&mut self.has_said_why, true) {
            info!("hashing on the CPU while batches are too small for a GPU to pay");
        }
    }
}
