//! The page, in a real browser.

use anyhow::Result;
use bartizan_abi::detail::Detail;
use bartizan_fakes::device::{FINDING, Running, Simulated};
use bartizan_harness::browser::{Browser, Key};
use bartizan_harness::proxy::Proxy;
use serde_json::json;

use crate::administration::HOSTILE;
use crate::storage::database;
use crate::{DEFAULTS, admitted, assert_stands, entry, https};

/// The lowest contrast between any text and what it lies on, as WCAG 2 defines it.
const LOWEST_CONTRAST: &str = "{
    const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
    const luminance = (colour) => channels(colour).slice(0, 3)
        .map((it) => it / 255).map((it) => it <= 0.04045 ? it / 12.92 : ((it + 0.055) / 1.055) ** 2.4)
        .reduce((sum, it, index) => sum + it * [0.2126, 0.7152, 0.0722][index], 0.05);
    const ground = (element) => {
        const colour = getComputedStyle(element).backgroundColor;
        return channels(colour)[3] === 0 ? ground(element.parentElement) : colour;
    };
    Math.min(...[...document.querySelectorAll('body *')].map((element) => {
        const pair = [getComputedStyle(element).color, ground(element)].map(luminance);
        return Math.max(...pair) / Math.min(...pair);
    }))
}";

/// A proxy with `pump` admitted, and `fan-000` to `fan-119`, which have never connected. Every third
/// of those is in the group `east`.
fn crowd() -> Result<(Proxy, Running)> {
    let mut proxy = Proxy::new()?;
    let pump = proxy.provision("pump")?;
    let mut text = format!(
        "{DEFAULTS}[group.east]\nlabels.site = 'leeds'\n{}",
        entry("pump")
    );
    for number in 0..120 {
        let name = format!("fan-{number:03}");
        proxy.provision(&name)?;
        let group = if number % 3 == 0 {
            "group = 'east'"
        } else {
            ""
        };
        text += &format!("[device.{name}]\nkeys = '{name}.key'\ngate = 'none'\n{group}\n");
    }
    proxy.configure(&text)?;
    proxy.start()?;
    let device = proxy.boot(&pump)?;
    proxy.expect("pump: admitted")?;
    Ok((proxy, device))
}

/// Opens `path` by a link with the token in it, as `bartizan run` prints.
fn visit(browser: &mut Browser, proxy: &Proxy, path: &str) -> Result<()> {
    browser.open(&format!(
        "http://{}{path}#token={}",
        proxy.admin,
        proxy.token()?
    ))?;
    browser.wait("!document.querySelector('.loading, #sign-in')")
}

fn browse(proxy: &Proxy, path: &str) -> Result<Browser> {
    let mut browser = Browser::new()?;
    visit(&mut browser, proxy, path).map(|()| browser)
}

/// Has the page update itself now, and not at its next turn.
fn refresh(browser: &mut Browser) -> Result<()> {
    browser.value("update()").map(drop)
}

/// Fills in the field that has the focus, or the next that matches `selector`, and presses Enter.
fn submit(browser: &mut Browser, selector: &str, text: &str) -> Result<()> {
    browser.tab_to(selector)?;
    browser.write(text)?;
    browser.press(Key::Enter)
}

fn sign_in(browser: &mut Browser, token: &str) -> Result<()> {
    browser.wait("document.querySelector('#token')")?;
    submit(browser, "#token", token)
}

#[test]
fn a_visitor_signs_in_over_tls_and_gives_orders_only_with_an_operators_token() -> Result<()> {
    let mut proxy = https::secured("127.0.0.1", "")?;
    let address = https::start(&mut proxy)?;
    let reader = proxy.create_token("guest", "--read-only")?;
    let operator = proxy.create_token("alice", "")?;
    let mut browser = Browser::new()?;
    // The browser does not know this test's authority.
    browser.call(
        "Security.setIgnoreCertificateErrors",
        json!({"ignore": true}),
    )?;
    browser.open(&format!("https://{address}/devices/pump"))?;
    sign_in(&mut browser, "mistyped")?;
    browser.expect("#news", "does not accept that token")?;

    sign_in(&mut browser, &reader)?;
    browser.expect("#caller", "guest (read-only)")?;
    browser.expect("#orders", "bartizan-proxy quarantine pump")?;
    assert_eq!(browser.value("document.forms.length")?, 0);
    assert_eq!(
        browser.text("#news")?,
        "",
        "the complaint is of the last token"
    );
    browser.tab_to("#sign-out")?;
    browser.press(Key::Enter)?;

    sign_in(&mut browser, &operator)?;
    browser.expect("#caller", "alice")?;
    submit(&mut browser, "#quarantine #reason", "stolen")?;
    browser.expect("#history", "stolen [by alice]")?;
    assert_stands(&proxy, "pump", "quarantined", false);
    browser.expect("#orders", "End the quarantine")?;
    browser.wait("document.activeElement.matches('h1')")?;
    submit(&mut browser, "#release #reason", "found")?;
    browser.expect("#history", "found [by alice]")?;
    assert_stands(&proxy, "pump", "waiting", false);
    assert_eq!(
        browser.value("location.href")?,
        format!("https://{address}/devices/pump")
    );

    proxy.run("token revoke alice")?;
    refresh(&mut browser)?;
    browser.expect("h1", "Sign in")?;
    assert_eq!(
        browser.value("sessionStorage.length + localStorage.length")?,
        0
    );
    Ok(())
}

#[test]
fn an_update_keeps_the_selection_the_focus_and_the_scroll() -> Result<()> {
    let (mut proxy, device) = crowd()?;
    let mut browser = browse(&proxy, "/")?;
    assert_eq!(
        browser.value("location.hash")?,
        "",
        "the token leaves the address"
    );
    browser.tab_to("#device-fan-020 a")?;
    browser.value(
        "getSelection().selectAllChildren(document.querySelector('#device-fan-020 .cause'))",
    )?;
    let place = "[document.activeElement.innerText, String(getSelection()).trim(), scrollY > 0,
        Math.round(document.activeElement.getBoundingClientRect().top)]";
    let before = browser.value(place)?;
    assert!(
        before[1].to_string().contains("never connected") && before[2] == true,
        "{before}"
    );

    // One row comes in at the top, and another moves there from below. The page finds out by itself.
    proxy.run("quarantine fan-030")?;
    device.send(Simulated::tamper)?;
    browser.expect("#tile-quarantined", "2")?;
    assert_eq!(browser.value(place)?, before);
    assert_eq!(browser.text("tbody .name")?, "fan-030");

    browser.click("#device-pump a")?;
    browser.expect("h1", "pump")?;
    browser.tab_to("#reason")?;
    browser.write("half a thou")?;
    refresh(&mut browser)?;
    assert_eq!(
        browser.value("document.activeElement.value")?,
        "half a thou"
    );

    proxy.kill();
    refresh(&mut browser)?;
    browser.expect("#news", "out of date")
}

#[test]
fn the_keyboard_alone_searches_filters_and_turns_the_pages() -> Result<()> {
    let (proxy, _device) = crowd()?;
    let mut browser = browse(&proxy, "/")?;
    browser.expect("#count", "1 to 50 of 121")?;
    assert!(browser.text("thead")?.contains("Since"));
    browser.tab_to("#next")?;
    for count in ["51 to 100 of 121", "101 to 121 of 121"] {
        browser.press(Key::Enter)?;
        browser.expect("#count", count)?;
        assert!(browser.has_focus("#next")?);
    }
    browser.value("history.back()")?;
    browser.expect("#count", "51 to 100 of 121")?;

    visit(&mut browser, &proxy, "/?page=999")?;
    browser.tab_to("#tile-waiting")?;
    browser.press(Key::Enter)?;
    browser.expect("#count", "1 to 50 of 120")?;
    browser.tab_to("#search")?;
    browser.write("FAN-11")?;
    browser.expect("#count", "1 to 10 of 10")?;
    browser.tab_to("#group")?;
    browser.call(
        "Input.dispatchKeyEvent",
        json!({"type": "char", "text": "e"}),
    )?;
    browser.expect("#count", "1 to 3 of 3")?;
    assert_eq!(
        browser.value("location.search")?,
        "?search=FAN-11&group=east&state=waiting"
    );

    browser.tab_to("#device-fan-114 a")?;
    browser.press(Key::Enter)?;
    browser.expect("#ungated", "has no gate")?;
    browser.tab_to("#place a:last-child")?;
    browser.press(Key::Enter)?;
    browser.expect("#count", "1 to 40 of 40, with site=leeds")?;
    submit(&mut browser, "#search", "pump")?;
    browser.expect("#count", "No device matches")?;

    visit(&mut browser, &proxy, "/devices/pmup")?;
    browser.expect("main", "there is no device \"pmup\"")?;
    browser.tab_to("main a")?;
    browser.press(Key::Enter)?;
    browser.expect("#count", "of 121")
}

#[test]
fn a_devices_page_explains_its_finding_and_has_its_whole_history() -> Result<()> {
    let (mut proxy, _, device) = admitted("", "")?;
    device.send(Simulated::tamper)?;
    proxy.expect("quarantined")?;
    let mut browser = browse(&proxy, "/devices/pump")?;
    browser.expect("#meaning", "no longer the one that booted")?;
    browser.expect("#findings", &format!("Current: {FINDING}"))?;
    browser.click("#reason")?;
    browser.write("reflashed")?;
    browser.click("#release button")?;
    proxy.expect("admitted")?;
    refresh(&mut browser)?;
    browser.expect("#findings", &format!("Past, and released: {FINDING}"))?;

    drop(device);
    for _ in 0..25 {
        proxy.http("POST /api/v1/devices/pump/quarantine", &proxy.bearer()?)?;
    }
    let since = proxy.json("status pump")?["since"].take();
    proxy.start()?;
    assert_eq!(proxy.json("status pump")?["since"], since);
    let total = proxy.json("events pump")?.as_array().map_or(0, Vec::len);
    visit(&mut browser, &proxy, "/devices/pump")?;
    browser.expect(
        "#count",
        &format!("20 of {total}, with {} older", total - 20),
    )?;
    browser.expect("#history li", "still quarantined")?;
    browser.click("#older")?;
    browser.expect("#history", "reflashed [by root]")?;
    assert_eq!(
        browser.text("#count")?,
        format!("{} of {total}", total - 20)
    );

    proxy.run("release pump")?;
    proxy.run("maintenance pump --for=1h")?;
    refresh(&mut browser)?;
    browser.expect("#held", "passes all the same, because it is in maintenance")?;
    assert!(!browser.text("#standing")?.contains("shut"));

    proxy.run("maintenance pump --end")?;
    proxy.configure(&format!("{DEFAULTS}{}report_only = true", entry("pump")))?;
    proxy.run("reload")?;
    refresh(&mut browser)?;
    browser.expect("#held", "because it is in report-only mode")?;
    assert!(!browser.text("#standing")?.contains("shut"));
    Ok(())
}

#[test]
fn hostile_text_stays_text_fits_a_phone_and_can_be_read_in_the_dark() -> Result<()> {
    let long = "w".repeat(60);
    let (mut proxy, _, device) = admitted(
        "",
        &format!("labels.note = '\"><img src=x>'\nlabels.serial = '{long}'\n"),
    )?;
    device.send(|device| {
        device.state.console = format!("{HOSTILE}\n{long}{long}").into();
        device.state.status.detail = Detail::new(HOSTILE);
        device.tamper()
    })?;
    proxy.expect("quarantined")?;
    proxy.run(&format!("quarantine pump --reason=<img/src=x>{long}"))?;
    // This waits for the device's console.
    proxy.run("report pump")?;

    let mut browser = Browser::new()?;
    browser.resize(390)?;
    for (path, selector, text) in [
        ("/devices/pump", "pre", "<script>document.title='taken'"),
        ("/?search=%22%3E%3Cimg+src%3Dx%3E", ".cause", "<script>"),
        (
            "/?label=note%3D%22%3E%3Cimg+src%3Dx%3E",
            "#count",
            "<img src=x>",
        ),
        ("/?%3Cimg%3E=x", "main", "<img>"),
    ] {
        visit(&mut browser, &proxy, path)?;
        assert_eq!(
            browser.value("document.querySelector('body :is(img, script)')?.outerHTML")?,
            json!(null)
        );
        browser.expect(selector, text)?;
        assert_eq!(
            browser.value("document.documentElement.scrollWidth")?,
            390,
            "{path}"
        );
        if selector == ".cause" {
            let sizes = browser.value("[document.querySelector('.cause').offsetWidth, document.querySelector('tbody tr').offsetHeight]")?;
            assert!(
                sizes[0].as_u64() > Some(300) && sizes[1].as_u64() < Some(200),
                "{sizes}"
            );
        }
        for scheme in ["light", "dark"] {
            let media = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
            browser.call("Emulation.setEmulatedMedia", media)?;
            let contrast = browser.value(LOWEST_CONTRAST)?;
            assert!(
                contrast.as_f64() >= Some(4.5),
                "{path}, {scheme}: {contrast}"
            );
        }
    }
    Ok(())
}

#[test]
fn a_devices_page_does_not_wait_for_a_locked_database() -> Result<()> {
    let (mut proxy, _, device) = admitted("", "")?;
    let lock = rusqlite::Connection::open(database(&proxy))?;
    lock.busy_timeout(bartizan_harness::proxy::TIMEOUT)?;
    lock.execute_batch("BEGIN EXCLUSIVE")?;
    device.send(Simulated::tamper)?;
    let mut browser = browse(&proxy, "/devices/pump")?;
    // Had it waited, it would have SQLite's own words.
    browser.expect("#unread", "it does not answer")?;
    browser.expect(
        "#history",
        &format!("Not stored yet: quarantined: {FINDING}"),
    )?;

    drop(lock);
    proxy.expect("pump: quarantined")?;
    refresh(&mut browser)?;
    browser.wait(
        "!document.querySelector('.alarm') && !document.body.innerText.includes('Not stored')",
    )
}
