//! A call that is right only if its work is in the order of the device's stream.

use std::time::Duration;

use tokenspeed_kernel::{Operands, Tensor};

use super::Workbench;
use crate::{Result, gpu::Gate};

/// For work on another stream to start while the device's own is held.
const HEAD_START: Duration = Duration::from_millis(2);

impl Workbench {
    /// Holds the stream, and queues a reset of the outputs, the call, and a copy of the outputs,
    /// which then takes their place. So work that does not wait for the stream is undone, and work
    /// that the stream does not wait for comes too late.
    pub(crate) fn call_in_stream_order(
        &mut self,
        gate: &mut Gate,
        call: impl FnOnce(&mut Operands) -> tokenspeed_kernel::Result<()>,
    ) -> Result<()> {
        let mut copies = Vec::new();
        for spec in self.specs.iter().filter(|spec| spec.is_output) {
            let copy = Tensor::copy_of(&self.device, self.operands.get(spec.role)?)?;
            copies.push((spec.role, copy));
        }

        gate.run_on_own_stream(|| {
            self.overwrite_with(&copies)?;
            call(self.operands())?;
            for (role, copy) in &mut copies {
                copy.copy_from(&self.device, self.operands.get(role)?)?;
            }
            std::thread::sleep(HEAD_START);
            Ok(())
        })?;
        self.overwrite_with(&copies)
    }

    fn overwrite_with(&mut self, copies: &[(&str, Tensor)]) -> Result<()> {
        for (role, copy) in copies {
            let output = self.operands.get_to_restore(role)?;
            output.copy_from(&self.device, copy)?;
        }
        Ok(())
    }
}
