//! The rates of each kind of GPU. Times are in nanoseconds, and rates in bytes a nanosecond.
//!
//! Hopper's were measured. The others are from data sheets, or where there is none, a guess from the nearest chip; they
//! need only be in proportion.

use tilewright_passes::Target;

pub struct Rates {
    /// The device that stands for the target on a machine that has none.
    pub device: &'static str,
    pub processors: u32,
    pub l2_mebibytes: u64,
    /// Clocks in a nanosecond, under the load of matrix work.
    pub clock: f64,
    pub memory: f64,
    pub l2: f64,
    /// What one processor can take in.
    pub processor: f64,
    /// In a clock of one processor: multiply-adds of 16-bit numbers by matrix instructions, and bytes of shared memory.
    pub products: f64,
    pub shared: f64,
    /// Whether it is known which processors' requests are merged on their way to the L2.
    pub merges_neighbours: bool,
}

pub const HOPPER: Rates = Rates {
    device: "NVIDIA H100 80GB HBM3",
    processors: 132,
    l2_mebibytes: 50,
    clock: 1.65,
    memory: 3100.0,
    l2: 6800.0,
    processor: 95.0,
    products: 2048.0,
    shared: 128.0,
    merges_neighbours: true,
};

impl Rates {
    pub fn of(target: &Target) -> Rates {
        let (device, processors, l2_mebibytes, [clock, memory, l2, processor, shared]) = match target.name {
            "sm_80" => ("NVIDIA A100-SXM4-80GB", 108, 40, [1.41, 1800.0, 4000.0, 60.0, 128.0]),
            "sm_89" => ("NVIDIA GeForce RTX 4090", 128, 72, [2.5, 950.0, 5000.0, 80.0, 128.0]),
            "sm_100a" => ("NVIDIA B200", 148, 126, [1.7, 7000.0, 12000.0, 130.0, 128.0]),
            "sm_120a" => ("NVIDIA GeForce RTX 5090", 170, 96, [2.4, 1700.0, 7000.0, 90.0, 128.0]),
            "sm_121a" => ("NVIDIA GB10", 48, 24, [2.4, 250.0, 2000.0, 90.0, 128.0]),
            "gfx90a" => ("AMD Instinct MI210", 104, 8, [1.7, 1400.0, 5000.0, 90.0, 128.0]),
            "gfx942" => ("AMD Instinct MI300X", 304, 32, [1.7, 4300.0, 17000.0, 100.0, 128.0]),
            "gfx950" => ("AMD Instinct MI355X", 256, 32, [2.0, 6500.0, 20000.0, 120.0, 256.0]),
            "gfx1100" => ("Radeon RX 7900 XTX", 48, 6, [2.4, 850.0, 4000.0, 100.0, 256.0]),
            "gfx1150" => ("AMD Radeon 890M Graphics", 8, 2, [2.6, 110.0, 700.0, 100.0, 256.0]),
            "gfx1151" => ("Radeon 8060S Graphics", 20, 2, [2.6, 230.0, 1500.0, 100.0, 256.0]),
            "gfx1201" => ("AMD Radeon RX 9070 XT", 32, 8, [2.6, 600.0, 3000.0, 120.0, 256.0]),
            "gfx1250" => ("AMD gfx1250", 256, 32, [2.0, 15000.0, 40000.0, 200.0, 512.0]),
            _ => return HOPPER,
        };
        let products = target.gpu().map_or(HOPPER.products, |gpu| gpu.products.into());
        Rates {
            device,
            processors,
            l2_mebibytes,
            clock,
            memory,
            l2,
            processor,
            products,
            shared,
            merges_neighbours: false,
        }
    }
}
