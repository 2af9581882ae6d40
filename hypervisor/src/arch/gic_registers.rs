//! The GICv3's system registers, under their own names. No access here has a barrier: the driver adds
//! those that it needs.

/// Declares a function that reads each register.
macro_rules! readers {
    ($($name:ident)*) => {$(
        #[doc = concat!("Reads `", stringify!($name), "`.")]
        #[inline(always)]
        pub fn $name() -> u64 {
            mrs!(stringify!($name))
        }
    )*};
}

/// Declares a function that writes each register.
macro_rules! writers {
    ($($name:ident)*) => {$(
        #[doc = concat!("Writes `", stringify!($name), "`.")]
        #[inline(always)]
        pub fn $name(value: u64) {
            msr!(stringify!($name); value);
        }
    )*};
}

/// Reads.
pub mod read {
    readers! {
        icc_iar1_el1 ich_vtr_el2 ich_hcr_el2 ich_vmcr_el2 ich_elrsr_el2 ich_ap0r0_el2 ich_ap1r0_el2
    }

    /// Reads a list register.
    #[inline(always)]
    pub fn list(slot: usize) -> u64 {
        match slot {
            0 => mrs!("ich_lr0_el2"),
            1 => mrs!("ich_lr1_el2"),
            2 => mrs!("ich_lr2_el2"),
            _ => mrs!("ich_lr3_el2"),
        }
    }
}

/// Writes.
pub mod write {
    writers! {
        icc_sre_el2 icc_sre_el1 icc_pmr_el1 icc_bpr1_el1 icc_ctlr_el1 icc_igrpen1_el1 icc_eoir1_el1
        icc_dir_el1 icc_sgi1r_el1 ich_hcr_el2 ich_vmcr_el2 ich_ap0r0_el2 ich_ap1r0_el2
    }

    /// Writes a list register.
    #[inline(always)]
    pub fn list(slot: usize, value: u64) {
        match slot {
            0 => msr!("ich_lr0_el2"; value),
            1 => msr!("ich_lr1_el2"; value),
            2 => msr!("ich_lr2_el2"; value),
            _ => msr!("ich_lr3_el2"; value),
        }
    }
}
