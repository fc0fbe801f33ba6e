//! The figures of each GPU.

use super::NativePath::{CtaPairs, Fp8, Fp8ByFp4, GatheredRows, Mxfp4, Mxfp8, Nvfp4, TensorMemory, Tma};
use super::mma::{ADA, AMPERE, BLOCK_SCALED_SYNC, CDNA2, CDNA3, CDNA4, GFX1250, HOPPER, RDNA3, RDNA4, TCGEN05};
use super::{Card, Gpu, Vendor};
use crate::Quirk;

pub fn named(name: &str) -> Option<Gpu> {
    Some(match name {
        "sm_80" => ampere(Card::A100),
        "sm_89" => ada(geforce(89)),
        "sm_90a" => hopper(),
        "sm_100a" => Gpu {
            processor: name.into(),
            compute_capability: 100,
            mma: TCGEN05,
            products: 4096,
            tensor_columns: 512,
            paths: vec![TensorMemory, Fp8, Mxfp8, Mxfp4, Nvfp4, CtaPairs, GatheredRows],
            ..hopper()
        },
        "sm_120a" => geforce_blackwell(120),
        "sm_121a" => geforce_blackwell(121),
        // These two's copies straight to shared memory move four bytes a lane, a quarter of what a load does.
        "gfx90a" => Gpu { mma: CDNA2, products: 512, ..cdna(name, 64) },
        "gfx942" => Gpu { mma: CDNA3, ..of_chiplets(38, cdna(name, 64)) },
        "gfx950" => Gpu {
            async_bytes: &[4, 16],
            async_in_lane_order: true,
            mma: CDNA4,
            products: 2048,
            ..of_chiplets(32, cdna(name, 160))
        },
        // Their multiprocessor is a pair of compute units.
        "gfx1100" => Gpu { mma: RDNA3, products: 512, outer_cache_bytes: 96 << 20, ..amd(name, [64, 128], 192) },
        "gfx1150" => Gpu { mma: RDNA3, products: 512, ..amd(name, [64, 128], 128) },
        "gfx1151" => Gpu { mma: RDNA3, products: 512, outer_cache_bytes: 32 << 20, ..amd(name, [64, 128], 192) },
        "gfx1201" => Gpu { mma: RDNA4, outer_cache_bytes: 64 << 20, ..amd(name, [64, 128], 192) },
        "gfx1250" => Gpu {
            async_bytes: &[4, 8, 16],
            has_tdm: true,
            mma: GFX1250,
            products: 4096,
            quirks: Quirk::ALL.to_vec(),
            ..of_chiplets(32, amd(name, [320, 320], 128))
        },
        _ => return None,
    })
}

pub fn ampere(Card { capability, shared_bytes, processor_shared_bytes }: Card) -> Gpu {
    Gpu {
        vendor: Vendor::Nvidia,
        processor: format!("sm_{capability}"),
        compute_capability: 80,
        lanes: 32,
        max_warps: 32,
        shared_bytes,
        processor_shared_bytes,
        reserved_shared_bytes: 1 << 10,
        processor_registers: 64 << 10,
        thread_registers: 255,
        accumulation_registers: 0,
        max_cluster: 1,
        chiplets: 1,
        chiplet_processors: 0,
        outer_cache_bytes: 0,
        specializes_warps: false,
        overlaps_launches: false,
        tma_box: 0,
        has_tdm: false,
        staggers_warps: false,
        async_bytes: &[4, 8, 16],
        async_in_lane_order: false,
        mma: AMPERE,
        products: 1024,
        warp_mma: &[],
        tensor_columns: 0,
        paths: Vec::new(),
        quirks: Vec::new(),
    }
}

pub fn hopper() -> Gpu {
    Gpu {
        processor: "sm_90a".into(),
        compute_capability: 90,
        max_cluster: 8,
        specializes_warps: true,
        overlaps_launches: true,
        tma_box: 256,
        mma: HOPPER,
        products: 2048,
        warp_mma: AMPERE,
        ..ampere(Card { capability: 90, shared_bytes: 227 << 10, processor_shared_bytes: 228 << 10 })
    }
}

fn geforce(capability: u32) -> Card {
    Card { capability, shared_bytes: 99 << 10, processor_shared_bytes: 100 << 10 }
}

pub fn ada(card: Card) -> Gpu {
    Gpu { compute_capability: 89, mma: ADA, products: 256, paths: vec![Fp8], ..ampere(card) }
}

/// It has TMA and no multicast, and so no use for clusters.
fn geforce_blackwell(capability: u32) -> Gpu {
    Gpu {
        processor: format!("sm_{capability}a"),
        compute_capability: capability,
        specializes_warps: true,
        overlaps_launches: true,
        tma_box: 256,
        mma: BLOCK_SCALED_SYNC,
        products: 256,
        warp_mma: BLOCK_SCALED_SYNC,
        paths: vec![Tma, Fp8, Mxfp8, Mxfp4, Fp8ByFp4, Nvfp4],
        ..ampere(geforce(capability))
    }
}

pub fn geforce_blackwell_on_hopper() -> Gpu {
    Gpu { processor: "sm_90a".into(), compute_capability: 90, paths: vec![Tma, Fp8], ..geforce_blackwell(120) }
}

fn cdna(name: &str, shared: u32) -> Gpu {
    Gpu { lanes: 64, max_warps: 16, accumulation_registers: 256, staggers_warps: true, ..amd(name, [shared; 2], 128) }
}

/// An Instinct card: eight chiplets, and 256 MiB of cache behind them.
fn of_chiplets(chiplet_processors: u32, gpu: Gpu) -> Gpu {
    Gpu { chiplets: 8, chiplet_processors, outer_cache_bytes: 256 << 20, ..gpu }
}

/// Shared memory of a block and of a multiprocessor, and the latter's registers, all in units of 1024.
fn amd(name: &str, shared: [u32; 2], registers: u32) -> Gpu {
    Gpu {
        vendor: Vendor::Amd,
        processor: name.into(),
        compute_capability: 0,
        lanes: 32,
        max_warps: 32,
        shared_bytes: shared[0] << 10,
        processor_shared_bytes: shared[1] << 10,
        reserved_shared_bytes: 0,
        processor_registers: registers << 10,
        // Those that every instruction can name.
        thread_registers: 256,
        accumulation_registers: 0,
        max_cluster: 1,
        chiplets: 1,
        chiplet_processors: 0,
        outer_cache_bytes: 0,
        specializes_warps: false,
        overlaps_launches: false,
        tma_box: 0,
        has_tdm: false,
        staggers_warps: false,
        async_bytes: &[],
        async_in_lane_order: false,
        mma: &[],
        products: 1024,
        warp_mma: &[],
        tensor_columns: 0,
        paths: Vec::new(),
        quirks: Vec::new(),
    }
}
