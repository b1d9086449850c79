//! The CUDA back end. The driver and NVRTC are loaded at run time, so no build needs either.

mod compile;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, DriverError, LaunchConfig, PushKernelArg,
};
use cudarc::nvrtc::Ptx;
use thiserror::Error;

pub use self::compile::compile_kernel;
use crate::Chains;

/// Small, so that a few thousand chains reach every multiprocessor.
const THREADS_PER_BLOCK: u32 = 32;

#[derive(Debug, Error)]
pub enum GpuError {
    #[error("no NVIDIA driver was found (libcuda.so)")]
    NoDriver,
    #[error(
        "NVRTC was not found (libnvrtc.so.12); install nvidia-cuda-nvrtc-cu12 and add its lib folder to LD_LIBRARY_PATH"
    )]
    NoCompiler,
    #[error("the NVIDIA libraries lack a function; CUDA 12 or later is needed")]
    TooOld,
    #[error("NVRTC cannot compile the kernel: {0}")]
    Compile(String),
    #[error("the NVIDIA driver reports {:?}", .0.0)]
    Driver(#[from] DriverError),
}

/// cudarc panics when a library lacks a function.
fn guarded<T>(work: impl FnOnce() -> Result<T, GpuError>) -> Result<T, GpuError> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(GpuError::TooOld))
}

pub(crate) struct Gpu {
    pub(crate) name: String,
    stream: Arc<CudaStream>,
    kernel: CudaFunction,
    /// The kernel's arguments after the first. They only ever grow.
    buffers: [CudaSlice<u8>; 9],
    scratch_starts: Vec<u64>,
}

impl Gpu {
    /// The first that `CUDA_VISIBLE_DEVICES` shows.
    pub(crate) fn open() -> Result<Self, GpuError> {
        #[expect(unsafe_code)]
        // SAFETY: it loads NVIDIA's library, whose initialisers are sound to run at any time.
        if !unsafe { cudarc::driver::sys::is_culib_present() } {
            return Err(GpuError::NoDriver);
        }
        guarded(|| {
            let context = CudaContext::new(0)?;
            let image = Ptx::from_binary(compile_kernel(context.compute_capability()?)?);
            let kernel = context.load_module(image)?.load_function("hash_chains")?;
            let stream = context.default_stream();
            let [a, b, c, d, e, f, g, h, i] = std::array::from_fn(|_| stream.alloc_zeros(8));
            let buffers = [a?, b?, c?, d?, e?, f?, g?, h?, i?];
            Ok(Self { name: context.name()?, stream, kernel, buffers, scratch_starts: Vec::new() })
        })
    }

    pub(crate) fn hash(&mut self, batch: &mut Chains) -> Result<(), GpuError> {
        batch.make_room_for_results();
        if batch.blocks.is_empty() { Ok(()) } else { guarded(|| Ok(self.launch(batch)?)) }
    }

    fn launch(&mut self, batch: &mut Chains) -> Result<(), DriverError> {
        let Self { stream, kernel, buffers, scratch_starts, .. } = self;
        let mut scratch_bytes = 0;
        scratch_starts.clear();
        for chain in &batch.chains {
            scratch_starts.push(scratch_bytes as u64);
            scratch_bytes += chain.message_bytes as usize;
        }
        let [chains, blocks, tokens, tails, secret, starts, scratch, hashed, agreeing] = buffers;
        upload(stream, chains, &batch.chains)?;
        upload(stream, blocks, &batch.blocks)?;
        upload(stream, tokens, &batch.tokens)?;
        upload(stream, tails, &batch.tails)?;
        upload(stream, secret, &const { xxhash_rust::const_xxh3::const_custom_default_secret(0) })?;
        upload(stream, starts, scratch_starts)?;
        reserve(stream, scratch, scratch_bytes)?;
        reserve(stream, hashed, size_of_val(&batch.hashed[..]))?;
        reserve(stream, agreeing, size_of_val(&batch.agreeing[..]))?;

        let count = batch.chains.len() as u32;
        let (grid_dim, block_dim) = ((count.div_ceil(THREADS_PER_BLOCK), 1, 1), (THREADS_PER_BLOCK, 1, 1));
        let mut call = stream.launch_builder(kernel);
        call.arg(&count).arg(&*chains).arg(&*blocks).arg(&*tokens).arg(&*tails).arg(&*secret).arg(&*starts);
        call.arg(scratch).arg(&mut *hashed).arg(&mut *agreeing);
        #[expect(unsafe_code)]
        // SAFETY: the arguments are the kernel's, in its order. `Chains` makes every offset in them
        // itself, and each buffer has just been sized for those offsets.
        unsafe { call.launch(LaunchConfig { grid_dim, block_dim, shared_mem_bytes: 0 }) }?;
        download(stream, hashed, &mut batch.hashed)?;
        download(stream, agreeing, &mut batch.agreeing)?;
        stream.synchronize()
    }
}

fn reserve(stream: &Arc<CudaStream>, buffer: &mut CudaSlice<u8>, bytes: usize) -> Result<(), DriverError> {
    if buffer.len() < bytes {
        *buffer = stream.alloc_zeros(bytes.max(buffer.len() * 3 / 2))?;
    }
    Ok(())
}

fn upload(
    stream: &Arc<CudaStream>,
    buffer: &mut CudaSlice<u8>,
    items: &[impl Pod],
) -> Result<(), DriverError> {
    let bytes: &[u8] = cast_slice(items);
    reserve(stream, buffer, bytes.len())?;
    if bytes.is_empty() { Ok(()) } else { stream.memcpy_htod(bytes, buffer) }
}

fn download(
    stream: &Arc<CudaStream>,
    buffer: &CudaSlice<u8>,
    items: &mut [impl Pod],
) -> Result<(), DriverError> {
    let bytes: &mut [u8] = cast_slice_mut(items);
    stream.memcpy_dtoh(&buffer.slice(..bytes.len()), bytes)
}
