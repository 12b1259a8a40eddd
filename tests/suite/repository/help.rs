//! Tests of the top-level help.

use crate::support::binary::TestHome;

#[test]
fn help_fits_one_screen_and_lists_every_command() {
    let home = TestHome::empty();

    let help = home.run(&["--help"]).assert_exit_code(0).stdout;
    assert!(help.lines().count() <= 30, "{help}");
    assert!(help.lines().all(|line| line.len() <= 100), "{help}");
    assert_eq!(home.run(&["help"]).assert_exit_code(0).stdout, help);

    let commands = home.run_json(&["commands"]);
    let listing = home.run(&["commands"]).assert_exit_code(0).stdout;
    assert_eq!(commands[0]["name"], "demo");

    for command in commands.as_array().unwrap() {
        let [name, about] = ["name", "about"].map(|field| command[field].as_str().unwrap());
        assert!(help.split([' ', ',', '\n']).any(|word| word == name), "{name}");
        assert!(listing.lines().any(|line| line.trim_start().starts_with(name) && line.ends_with(about)), "{name}");
        let stdout = home.run(&["help", name]).assert_exit_code(0).stdout;
        assert!(stdout.contains(&format!("Usage: sentinel {name}")), "{name}");
    }
}
