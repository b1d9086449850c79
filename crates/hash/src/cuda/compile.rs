//! Compiling the kernel with NVRTC, for one card.

use std::ffi::{CString, c_char, c_int};

use cudarc::nvrtc::result::{self, NvrtcError};
use cudarc::nvrtc::sys;

use super::GpuError;

const SOURCE: &str = concat!(include_str!("digests.cuh"), include_str!("kernel.cu"));

/// The kernel for a card of this compute capability, such as `(9, 0)`, as the driver loads it.
///
/// That is a cubin, since a driver refuses the PTX of an NVRTC that is newer than itself. Only a
/// card that NVRTC does not know gets PTX, and then the driver is the newer of the two.
pub fn compile_kernel((major, minor): (i32, i32)) -> Result<Vec<u8>, GpuError> {
    #[expect(unsafe_code)]
    // SAFETY: it loads NVIDIA's library, whose initialisers are sound to run at any time.
    if !unsafe { sys::is_culib_present() } {
        return Err(GpuError::NoCompiler);
    }
    let known = architectures()?.into_iter().filter(|&known| known <= 10 * major + minor).max();
    let known = known.ok_or_else(|| {
        GpuError::Compile(format!("it supports no card as old as compute capability {major}.{minor}"))
    })?;
    let program = Program::new()?;
    // A cubin also runs on the later cards of its major version.
    if known / 10 == major {
        program.compile(&format!("sm_{known}"))?;
        Ok(program.read(sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN)?)
    } else {
        program.compile(&format!("compute_{known}"))?;
        Ok(program.read(sys::nvrtcGetPTXSize, sys::nvrtcGetPTX)?)
    }
}

impl From<NvrtcError> for GpuError {
    fn from(error: NvrtcError) -> Self {
        Self::Compile(format!("{:?}", error.0))
    }
}

/// Each as ten times its major version plus its minor one.
#[expect(unsafe_code)]
fn architectures() -> Result<Vec<c_int>, NvrtcError> {
    let mut count = 0;
    // SAFETY: it writes one integer.
    unsafe { sys::nvrtcGetNumSupportedArchs(&mut count) }.result()?;
    let mut all = vec![0; count as usize];
    // SAFETY: it writes as many integers as it has just said.
    unsafe { sys::nvrtcGetSupportedArchs(all.as_mut_ptr()) }.result()?;
    Ok(all)
}

struct Program {
    handle: sys::nvrtcProgram,
    /// NVRTC may read it for as long as the program lives.
    _source: CString,
}

type Getter<T> = unsafe fn(sys::nvrtcProgram, *mut T) -> sys::nvrtcResult;

#[expect(unsafe_code)]
impl Program {
    fn new() -> Result<Self, GpuError> {
        let source = CString::new(SOURCE).map_err(|error| GpuError::Compile(error.to_string()))?;
        Ok(Self { handle: result::create_program(&source, None)?, _source: source })
    }

    fn compile(&self, architecture: &str) -> Result<(), GpuError> {
        let options = [format!("--gpu-architecture={architecture}")];
        // SAFETY: the handle is valid until `self` is dropped.
        if unsafe { result::compile_program(self.handle, &options) }.is_ok() {
            return Ok(());
        }
        let log = self.read(sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog)?;
        Err(GpuError::Compile(String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned()))
    }

    /// `size` and `content` must be NVRTC's two functions for one output.
    fn read(&self, size: Getter<usize>, content: Getter<c_char>) -> Result<Vec<u8>, NvrtcError> {
        let mut length = 0;
        // SAFETY: the handle is valid, and the function writes one size.
        unsafe { size(self.handle, &mut length) }.result()?;
        let mut bytes = vec![0_u8; length];
        // SAFETY: the handle is valid, and the buffer has the size that NVRTC asked for.
        unsafe { content(self.handle, bytes.as_mut_ptr().cast()) }.result()?;
        Ok(bytes)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        #[expect(unsafe_code)]
        // SAFETY: the handle is valid, and is not used again.
        unsafe { result::destroy_program(self.handle) }.unwrap_or_default();
    }
}
