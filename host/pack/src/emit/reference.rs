//! The allow-list that the hypervisor enforces, and the reference values that attestation compares
//! a device's measurements with.

use bartizan_abi::image::unpadded;
use bartizan_abi::measure::{Item, name};
use bartizan_attestation::{AllowList, Measured, Omissions, Reference, files};
use sha2::{Digest, Sha256};

use crate::error::{Result, error};
use crate::model::{Domain, Measurement};

/// The files in the `initramfs` of `domain`. They come with the image, so any allow-list takes them
/// in.
pub(super) fn carried(domain: &Domain, initramfs: &[u8]) -> Result<AllowList> {
    const FORMATS: &str = "make it again, as `newc` cpio, plain or compressed by gzip, zstd, \
                           `xz --check=crc32` or `lz4 -l`";
    let found = files::in_initramfs(initramfs).map_err(|cause| {
        let name = &domain.name;
        error!("cannot list the programs in the initramfs of `{name}`: {cause}").help(FORMATS)
    })?;
    let mut list = AllowList::default();
    list.digests.extend(found.iter().map(|(_, digest)| digest));
    Ok(list)
}

/// The digests for the hypervisor to enforce, end to end and in rising order.
pub(super) fn enforced(measurement: &Measurement, carried: &AllowList) -> Vec<u8> {
    match &measurement.allowed {
        Some(allowed) if measurement.enforces => {
            let digests = allowed.digests.union(&carried.digests);
            digests.flatten().copied().collect()
        }
        _ => Vec::new(),
    }
}

/// The reference values of the finished `image`, whose measured parts are `items`.
pub(super) fn values(
    measurement: &Measurement,
    omitted: Omissions,
    carried: AllowList,
    items: &[Item],
    image: &[u8],
) -> Reference {
    let mut boot = vec![Measured {
        name: name::FIRST.into(),
        sha256: [0; _],
    }];
    for item in items {
        let part = &image[item.file.start as usize..item.file.end() as usize];
        boot.push(Measured {
            name: unpadded(&item.name).into(),
            sha256: Sha256::digest(part).into(),
        });
    }
    Reference {
        version: Reference::VERSION,
        boot,
        carried,
        allowed: measurement.allowed.clone(),
        omitted: Some(omitted),
    }
}
