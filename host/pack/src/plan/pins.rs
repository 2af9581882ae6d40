//! Gives each pin one owner and a safe level.
//!
//! A domain owns the pins that it names, and those that its devices' lines of `config.txt` set.

use bartizan_abi::image::Wiring;

use crate::board::{Board, BoardDevice, BoardPins};
use crate::error::{Error, Result, error};
use crate::model::{BootLoader, Domain, GpioPin, SafeLevel};
use crate::source::{Located, Place};
use crate::units;

/// The words of `config.txt` for functions, in the order of the controller's codes.
const FUNCTIONS: [&str; 8] = ["ip", "op", "a5", "a4", "a0", "a1", "a2", "a3"];
/// Likewise for pulls.
const PULLS: [&str; 3] = ["pn", "pu", "pd"];

/// What a pin is while its owner does not run.
#[derive(Clone, Copy)]
struct Setting {
    number: u8,
    function: u8,
    pull: u8,
    is_high: bool,
}

/// A domain's claim to a pin, for itself or for one of its devices.
struct Claim {
    owner: usize,
    device: Option<&'static BoardDevice>,
    setting: Setting,
    place: Place,
}

/// The device by which the domain at `index` reaches its `pins`, unless it has none or lists that.
pub(super) fn controller(
    board: &'static Board,
    domains: &[Domain],
    index: usize,
) -> Result<Option<Located<&'static BoardDevice>>> {
    let domain = &domains[index];
    let Some((all, pins)) = board.pins.as_ref().zip(domain.device_request.pins.as_ref()) else {
        return Ok(None);
    };
    let [name, whole] = [&domain.name, &all.controller];
    let listed = |domain: &Domain| {
        let mut devices = domain.device_request.devices.iter().flatten();
        devices
            .find(|it| it.name == *whole)
            .map(|it| it.place.clone())
    };
    for (other_index, other) in domains.iter().enumerate() {
        let other_name = &other.name;
        if let Some(place) = listed(other).filter(|_| other_index != index) {
            let cure = match all.divided {
                Some(_) => format!("give `{other_name}` its own `pins` in place of `{whole}`"),
                None => format!("on {}, one domain has all the pins", board.name),
            };
            return Err(
                error!("`{name}` cannot have pins while `{other_name}` has `{whole}`")
                    .at(&pins.place)
                    .against(&place, "this is all of them")
                    .help(cure),
            );
        }
        let earlier = other.device_request.pins.as_ref();
        if let Some(earlier) = earlier.filter(|_| other_index < index && all.divided.is_none()) {
            return Err(
                error!("{} cannot divide its pins among domains", board.name)
                    .at(&pins.place)
                    .against(&earlier.place, format!("`{other_name}` has them")),
            );
        }
    }
    Ok(listed(domain).is_none().then(|| Located {
        value: board.device(all.divided.as_ref().unwrap_or(whole)),
        place: pins.place.clone(),
    }))
}

/// Fills in the pins of each domain, which has its devices.
pub(crate) fn assign(board: &Board, domains: &mut [Domain], loader: &BootLoader) -> Result<()> {
    let Some(all) = &board.pins else {
        return Ok(());
    };
    let claims = claims(all, domains);
    for (number, claim) in claims.iter().enumerate() {
        let pin = claim.setting.number;
        if let Some(earlier) = claims[..number].iter().find(|it| it.setting.number == pin) {
            return Err(conflict(domains, earlier, claim));
        }
    }

    let has_whole = |domain: &Domain| domain.devices.iter().any(|it| it.name == all.controller);
    let is_whole_owned = domains.iter().any(has_whole);
    for claim in claims {
        let pin = claim.setting.number;
        let sets_it = |line: &&String| settings(all, line).iter().any(|it| it.number == pin);
        let own_line = loader.config.iter().find(sets_it);
        if let (Some(line), None) = (own_line, claim.device) {
            return Err(error!("pin {pin} is also set by `{line}` in `config_txt`")
                .at(&claim.place)
                .help("take it out of that line, since `pins` sets it from the boot loader on"));
        }
        // The user, or the owner of the whole controller, has the last word on a device's pins.
        if claim.device.is_none() || own_line.is_none() && !is_whole_owned {
            wire(&mut domains[claim.owner].sharing.wiring, claim.setting);
        }
    }
    // A controller that cannot be divided has no pin that the board needs, so all become inputs.
    for domain in domains.iter_mut().filter(|it| has_whole(it)) {
        if all.divided.is_none() {
            domain.sharing.wiring.pins = (1 << all.count) - 1;
        }
    }
    Ok(())
}

/// The lines of `config.txt` that give a domain's pins their safe levels before the hypervisor starts.
pub(crate) fn config_lines(domain: &Domain) -> impl Iterator<Item = String> {
    let wiring = &domain.sharing.wiring;
    domain.pins().map(|GpioPin { number, safe }| {
        let function = FUNCTIONS[usize::from(wiring.functions[usize::from(number)])];
        let pull = PULLS[usize::from(wiring.pulls[usize::from(number)])];
        let level = match safe {
            SafeLevel::Low => ",dl",
            SafeLevel::High => ",dh",
            _ => "",
        };
        format!("gpio={number}={function},{pull}{level}")
    })
}

/// Every device's claims, and then every domain's own.
fn claims(all: &BoardPins, domains: &[Domain]) -> Vec<Claim> {
    let mut claims = Vec::new();
    for (owner, domain) in domains.iter().enumerate() {
        for device in domain.device_request.devices.iter().flatten() {
            let is_taken_over = |pin: u8| {
                device.chip_selects.contains(&pin) && domain.pins().any(|own| own.number == pin)
            };
            let pins = device.config.iter().flat_map(|line| settings(all, line));
            claims.extend(
                pins.filter(|it| !is_taken_over(it.number))
                    .map(|setting| Claim {
                        owner,
                        device: Some(device.value),
                        setting,
                        place: device.place.clone(),
                    }),
            );
        }
    }
    for (owner, domain) in domains.iter().enumerate() {
        let pins = domain.device_request.pins.iter().flat_map(|it| it.iter());
        claims.extend(pins.map(|pin| Claim {
            owner,
            device: None,
            setting: safe_setting(all, pin.value),
            place: pin.place.clone(),
        }));
    }
    claims
}

fn conflict(domains: &[Domain], earlier: &Claim, later: &Claim) -> Error {
    let pin = later.setting.number;
    let [first, second] = [earlier, later].map(|claim| &domains[claim.owner].name);
    let error = match (earlier.device, later.device) {
        (Some(one), Some(other)) => error!(
            "`{}` of `{second}` and `{}` of `{first}` both need pin {pin}",
            other.name, one.name
        ),
        (Some(device), None) => error!("pin {pin} belongs to `{}` of `{first}`", device.name)
            .help(format!("that is {}", device.description)),
        _ if first == second => error!("pin {pin} is listed twice for `{first}`"),
        _ => error!("pin {pin} is given to both `{first}` and `{second}`"),
    };
    error
        .at(&later.place)
        .against(&earlier.place, "first given here")
}

/// An output is also pulled towards its level, which then holds if its owner makes it an input.
fn safe_setting(all: &BoardPins, GpioPin { number, safe }: GpioPin) -> Setting {
    Setting {
        number,
        function: if safe.is_driven() {
            Wiring::OUTPUT
        } else {
            Wiring::INPUT
        },
        pull: match safe {
            SafeLevel::Input => pull_at_power_on(all, number),
            SafeLevel::High | SafeLevel::PullUp => Wiring::PULL_UP,
            SafeLevel::Low | SafeLevel::PullDown => Wiring::PULL_DOWN,
            SafeLevel::Floating => 0,
        },
        is_high: safe == SafeLevel::High,
    }
}

fn pull_at_power_on(all: &BoardPins, number: u8) -> u8 {
    match all.pulled_up_below {
        Some(limit) if number < limit => Wiring::PULL_UP,
        Some(_) => Wiring::PULL_DOWN,
        None => 0,
    }
}

/// What a line such as `gpio=2-3=a0,pu` sets. Any other line of `config.txt` sets no pin.
fn settings(all: &BoardPins, line: &str) -> Vec<Setting> {
    let line = line.to_ascii_lowercase().replace(' ', "");
    let Some((pins, words)) = line.strip_prefix("gpio=").and_then(|it| it.split_once('=')) else {
        return Vec::new();
    };
    let ranges = units::ranges(pins).unwrap_or_default();
    let code = |names: &[&str]| {
        let mut words = words.split(',');
        words.find_map(|word| Some(names.iter().position(|it| *it == word)? as u8))
    };
    let is_named = |&number: &u8| ranges.iter().any(|it| it.contains(&number.into()));
    let setting = |number| Setting {
        number,
        function: code(&FUNCTIONS).unwrap_or(Wiring::INPUT),
        pull: code(&PULLS).unwrap_or(pull_at_power_on(all, number)),
        is_high: false,
    };
    (0..all.count).filter(is_named).map(setting).collect()
}

fn wire(wiring: &mut Wiring, setting: Setting) {
    let pin = usize::from(setting.number);
    wiring.pins |= 1 << pin;
    wiring.high |= u32::from(setting.is_high) << pin;
    wiring.functions[pin] = setting.function;
    wiring.pulls[pin] = setting.pull;
}
