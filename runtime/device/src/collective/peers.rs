//! Tensors that the ranks of one process share, so that a kernel can read and write its peers' memory.

use crate::buffer::{Memory, Share};
use crate::device::Backend;
use crate::error::Result;
use crate::{Buffer, Device, Error, Tensor, dense_strides, gpu, tensor_bytes};
use std::sync::Arc;
use tilewright_ir::Elem;

/// On the host, each rank's part starts on a cache line of its own.
const HOST_GRANULE: usize = 128;

/// The devices of ranks whose kernels run at the same time.
pub struct Peers {
    devices: Vec<Device>,
    order: Arc<tilewright_ir::Peers>,
}

impl Peers {
    /// Takes each rank's device. Ranks on one GPU each need [a queue of their own](Device::for_peer).
    pub fn new(devices: &[Device]) -> Result<Peers> {
        let Some(first) = devices.first() else { return Err(Error::Input("there must be at least one rank".into())) };
        for (rank, device) in devices.iter().enumerate() {
            if (device.info().kind, device.target().name) != (first.info().kind, first.target().name) {
                return Err(Error::Input(format!("ranks 0 and {rank} have different kinds of device")));
            }
            if matches!(device.backend(), Backend::Gpu(_)) && devices[..rank].iter().any(|other| other.is(device)) {
                return Err(Error::Input(format!("rank {rank} has another's stream, so they could not run at once")));
            }
        }
        Ok(Peers { devices: devices.to_vec(), order: Arc::default() })
    }

    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// One zeroed tensor, as each rank sees it. It has an axis for the ranks before `shape`, and its slice `r` lies in the
    /// memory of rank `r`. Only kernels can touch it.
    pub fn zeros(&self, elem: Elem, shape: &[usize]) -> Result<Vec<Tensor>> {
        let (bytes, ranks) = (tensor_bytes(elem, shape)?, self.devices.len());
        let context = |device: &Device| if let Backend::Gpu(it) = device.backend() { Some(it.clone()) } else { None };
        let (memory, pitch) = match self.devices.iter().map(context).collect() {
            Some(contexts) => {
                let spread = gpu::Spread::new(contexts, bytes)?;
                let pitch = spread.pitch;
                (Arc::new(Memory::Spread(spread)), pitch)
            }
            None => {
                let pitch = bytes.max(1).next_multiple_of(HOST_GRANULE);
                let whole = self.devices[0].alloc(pitch * ranks)?;
                self.order.forget(whole.address()..whole.address() + whole.len());
                (whole.into_memory(), pitch)
            }
        };
        let strides = [vec![pitch / elem.bytes() as usize], dense_strides(shape)].concat();
        let view = |(rank, device): (u32, &Device)| {
            let share = Memory::Shared(Share { memory: memory.clone(), order: self.order.clone(), rank });
            Buffer::new(device, share, pitch * ranks).strided(elem, &[&[ranks], shape].concat(), &strides)
        };
        (0..).zip(&self.devices).map(view).collect()
    }
}

impl Device {
    /// A device for one more rank on the same hardware. On a GPU it has a stream of its own. Any other device serves as it
    /// is, since it runs a launch on shared tensors outside its queue.
    pub fn for_peer(&self) -> Result<Device> {
        let Backend::Gpu(context) = self.backend() else { return Ok(self.clone()) };
        let backend = Backend::Gpu(gpu::Context::new(context.driver.clone())?);
        Ok(Device::new(
            backend,
            self.ordinal(),
            vec![self.target().clone()],
            self.info().clone(),
            self.assembler().clone(),
        ))
    }
}
