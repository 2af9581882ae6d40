//! Finds out whether a kernel has the [hooks](bartizan_abi::hooks) for measuring programs, and which
//! of its words they occupy.

use bartizan_abi::hooks::Hooks;
use bartizan_abi::integrity::Site;

use crate::error::Error;
use crate::image::Image;
use crate::types::Types;

/// The hooks that the measurer will use in this `Image`. They need its own BTF, which it reads from
/// the running kernel.
pub fn hooks(file: &[u8]) -> Result<Hooks, Error> {
    let types = Types::find(Image::new(file)?)?;
    Hooks::of(|name| types.has_function(name)).map_err(Error::Needs)
}

/// `CONFIG_LSM`, the security modules that run unless `lsm=` names others, if it can be told from
/// the Image's other strings.
pub fn default_security_modules(file: &[u8]) -> Option<&str> {
    memchr::memmem::find_iter(file, b"lockdown,").find_map(|at| {
        let start = memchr::memrchr(0, &file[..at])? + 1;
        let list = &file[start..at + memchr::memchr(0, &file[at..])?];
        let is_list = (list.iter()).all(|byte| byte.is_ascii_lowercase() || *byte == b',');
        str::from_utf8(list).ok().filter(|_| is_list)
    })
}

/// The sites that the measurer occupies, with the rules that say so, given where functions `start` and
/// the kernel's other `sites`.
pub(crate) fn sites(
    file: &[u8],
    start: impl Fn(&'static str) -> Result<u32, Error>,
    sites: &[Site],
) -> Result<Vec<Site>, Error> {
    let stub = |name| {
        // The pointer to a function's tracer lies before that function.
        let pointer = start(name)?.wrapping_sub(8);
        let index = sites.partition_point(|site| site.offset < pointer);
        let own = sites[index..].first_chunk::<3>();
        let own = own.filter(|[low, _, call]| low.offset == pointer && call.rule == Site::LSM_CALL);
        let own = own.ok_or(Error::Unrecognised("LSM hooks"))?;
        Ok(own.map(|Site { offset, rule }| Site {
            offset,
            rule: rule | Site::MEASURER,
        }))
    };
    match hooks(file)? {
        Hooks::Lsm => Ok(Result::<Vec<_>, _>::from_iter(Hooks::STUBS.map(stub))?.concat()),
        Hooks::Ima => Ok(vec![Site {
            offset: start(Hooks::PROBED)?,
            rule: Site::MEASURER_PROBE,
        }]),
    }
}
