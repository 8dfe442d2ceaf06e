import { execFile } from 'node:child_process';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import t from 'tap';
import { startScriptedDaemon } from '../../support/scripted-daemon.js';
import { createShell, UNSET_NODE_OPTIONS, waitUntil } from '../../support/shell.js';

const { root, workspace, env, runJson } = createShell(t);

/** Starts an interactive bash in a private tmux server. */
async function startTerminal(t) {
  const serverArgs = ['-u', '-f', '/dev/null', '-S', join(root, `tmux-${crypto.randomUUID().slice(0, 8)}`)];
  const runTmux = async (...args) =>
    (await promisify(execFile)('tmux', [...serverArgs, ...args], { cwd: workspace, env })).stdout;
  const readScreen = () => runTmux('capture-pane', '-p', '-J');
  const waitForScreen = (pattern) =>
    waitUntil(
      async () => pattern.exec(await readScreen()),
      async () => `${pattern} in:\n${await readScreen()}`,
    );
  const pressKeys = (...keys) => runTmux('send-keys', ...keys);
  const typeLine = (text) => runTmux('send-keys', '-l', `${text}\r`);
  const readPaneState = async (format) => (await runTmux('display-message', '-p', format)).trim();
  const readModes = async () =>
    (await promisify(execFile)('stty', ['-g', '-F', await readPaneState('#{pane_tty}')])).stdout;
  /** Waits for the outer shell's prompt, and returns the status of its last command. */
  const waitForExitStatus = async () => Number((await waitForScreen(/\[(\d+)\]\$ *\n*$/))[1]);
  const enterCommand = async (command) => {
    // Clears the previous command's output and prompt, which would otherwise match the patterns for this command.
    await typeLine('clear');
    await waitForScreen(/^\[0\]\$ *\n*$/);
    await typeLine(`clear; echo started; ${command}`);
    await waitForScreen(/^started\n/);
  };

  const bashArgv = ['env', ...UNSET_NODE_OPTIONS, 'PS1=[$?]$ ', 'HISTFILE=', 'bash', '--norc', '--noediting'];
  await runTmux('new-session', '-d', '-x', '100', '-y', '30', ...bashArgv);
  t.teardown(() => runTmux('kill-server'));
  await waitForExitStatus();
  return {
    runTmux,
    readScreen,
    waitForScreen,
    pressKeys,
    typeLine,
    enterCommand,
    readPaneState,
    readModes,
    waitForStatus: waitForExitStatus,
  };
}

t.test('run shows a progress line while the job awaits approval, and erases it when the job starts', async (t) => {
  const approvalShell = createShell(t);
  const configFile = join(approvalShell.root, 'config.yaml');
  writeFileSync(configFile, 'approvals: { policies: [sealed] }');
  const { enterCommand, waitForScreen, waitForStatus: waitForExitStatus, readScreen } = await startTerminal(t);
  const cordonCommand = `CORDON_CONFIG=${configFile} CORDON_STATE_DIR=${approvalShell.env.CORDON_STATE_DIR} cordon`;
  await enterCommand(`${cordonCommand} run -p sealed -- echo approved`);
  await waitForScreen(/^cordon: the job has not started.*\(\d+s\)/m);
  const pipedResult = approvalShell.runShell('cordon run -p sealed -- true </dev/null');
  await waitForScreen(/\(([2-9]|\d\d+)s\)/);
  for (const { approval } of await waitUntil(async () => {
    const { approvals } = await approvalShell.runJson('cordon approvals --json');
    return approvals.length === 2 && approvals;
  })) {
    await approvalShell.runShell(`cordon approvals approve ${approval}`);
  }
  t.equal(await waitForExitStatus(), 0);
  t.match(await readScreen(), /^started\napproved *\n/);
  t.same(await pipedResult, { status: 0, stdout: '', stderr: '' });
});

t.test('the CLI prints colour and empty-list messages only on a terminal, and NO_COLOR disables colour', async (t) => {
  const { enterCommand, waitForStatus: waitForExitStatus, runTmux } = await startTerminal(t);
  const captureOutput = async (command) => {
    await enterCommand(command);
    await waitForExitStatus();
    return runTmux('capture-pane', '-p', '-e');
  };
  t.match(await captureOutput('cordon unknown'), '\x1b[31mcordon:');
  t.notMatch(await captureOutput('NO_COLOR=1 cordon unknown; cordon unknown 2>&1 | cat'), '\x1b');
  t.match(await captureOutput('cordon token list; cordon token list | wc -c'), /^started\nthere are no tokens\n0\n/);
});

t.test('run supports the alternate screen and a resize in vim, and restores the terminal on exit', async (t) => {
  const {
    runTmux,
    waitForScreen,
    pressKeys,
    typeLine,
    readPaneState,
    readModes,
    waitForStatus: waitForExitStatus,
  } = await startTerminal(t);
  const initialModes = await readModes();
  await typeLine('cordon run -- vim -u NONE -N -n -i NONE note.txt');
  await waitForScreen(/"note.txt" \[New/);
  t.equal(await readPaneState('#{alternate_on}'), '1');
  await pressKeys('i', 'héllo', 'Escape');
  await waitForScreen(/^héllo/);
  await runTmux('resize-window', '-x', '70', '-y', '40');
  await waitForScreen(/^héllo *\n(~ *\n){38}/);
  await typeLine(':echo &columns . "x" . &lines');
  await waitForScreen(/70x40/);
  await typeLine(':wq');
  t.equal(await waitForExitStatus(), 0);
  t.equal(readFileSync(join(workspace, 'note.txt'), 'utf8'), 'héllo\n');
  t.strictSame([await readModes(), await readPaneState('#{alternate_on}')], [initialModes, '0']);
});

t.test('run restores the screen, cursor and terminal modes after the job is killed', async (t) => {
  const {
    waitForScreen,
    typeLine,
    readPaneState,
    readModes,
    waitForStatus: waitForExitStatus,
  } = await startTerminal(t);
  const initialModes = await readModes();
  await typeLine('cordon run -- vim -u NONE -N -n -i NONE killed.txt');
  await waitForScreen(/"killed.txt" \[New/);
  t.not(await readModes(), initialModes);
  await typeLine(String.raw`:call echoraw("\e[?25l\e[?1000h") | call system("kill -KILL " . getpid())`);
  t.equal(await waitForExitStatus(), 137);
  t.equal(await readPaneState('#{alternate_on} #{cursor_flag} #{mouse_any_flag} #{keypad_cursor_flag}'), '0 1 0 0');
  t.equal(await readModes(), initialModes);
});

t.test('run forwards Ctrl-C and Ctrl-D to a Python prompt', async (t) => {
  const { waitForScreen, pressKeys, typeLine, waitForStatus: waitForExitStatus } = await startTerminal(t);
  await typeLine('cordon run -- python3 -q');
  await waitForScreen(/>>>/);
  // Python misses a signal that arrives just before it enters a sleep, so each sleep is short.
  await typeLine('import time; n = 42; print(n * 2); [time.sleep(0.05) for _ in range(12000)]');
  await waitForScreen(/^84/m);
  await pressKeys('C-c');
  await waitForScreen(/KeyboardInterrupt *\n>>>/);
  await typeLine('n + 1');
  await waitForScreen(/^43 *\n>>>/m);
  await pressKeys('C-d');
  t.equal(await waitForExitStatus(), 0);
});

t.test('run supports Ctrl-Z and fg in an interactive shell', async (t) => {
  const { waitForScreen, pressKeys, typeLine, waitForStatus: waitForExitStatus } = await startTerminal(t);
  await typeLine(`cordon run -e 'PS1=inner> ' -- bash --norc`);
  await waitForScreen(/^inner>/m);
  await typeLine(`sh -c 'echo "wait"ing; read word; echo "got $word"'`);
  await waitForScreen(/^waiting/m);
  await pressKeys('C-z');
  await waitForScreen(/Stopped.*\ninner>/);
  await typeLine('fg');
  await waitForScreen(/fg *\nsh -c/);
  await typeLine('input');
  await waitForScreen(/^got input *\ninner>/m);
  await typeLine('exit 6');
  t.equal(await waitForExitStatus(), 6);
});

t.test(
  'run allocates a separate pty, copies its output unchanged, and keeps a redirected stderr separate',
  async (t) => {
    const { enterCommand, readScreen, readPaneState, waitForStatus: waitForExitStatus } = await startTerminal(t);
    await enterCommand(
      String.raw`cordon run -c 'stat -Lc %d:%i /dev/stdin >tty; echo err >&2; stty -opost; printf "a\nb\r\n"' 2>err`,
    );
    t.equal(await waitForExitStatus(), 0);
    t.match(await readScreen(), /^started\na *\n b *\n/);
    t.equal(readFileSync(join(workspace, 'err'), 'utf8'), 'err\n');
    const { stdout: callerTty } = await promisify(execFile)('stat', [
      '-c',
      '%d:%i',
      await readPaneState('#{pane_tty}'),
    ]);
    t.match(readFileSync(join(workspace, 'tty'), 'utf8'), /^\d+:\d+\n$/);
    t.not(readFileSync(join(workspace, 'tty'), 'utf8'), callerTty);
  },
);

t.test("run gives the job no access to the caller's terminal device, with or without a pty", async (t) => {
  const { enterCommand, readPaneState, waitForStatus: waitForExitStatus } = await startTerminal(t);
  const callerTty = await readPaneState('#{pane_tty}');
  const listScript = `stat -Lc %d:%i /proc/$$/fd/* /dev/pts/* ${callerTty} >devices 2>&-; (: </dev/tty) 2>&- && echo tty >>devices`;
  const { stdout: callerDevice } = await promisify(execFile)('stat', ['-c', '%d:%i', callerTty]);
  const probeAccess = async (command) => {
    await enterCommand(`${command} bash -c '${listScript}'`);
    await waitForExitStatus();
    const text = readFileSync(join(workspace, 'devices'), 'utf8');
    return { hasDevice: text.split('\n').includes(callerDevice.trim()), hasControllingTty: text.endsWith('tty\n') };
  };
  t.strictSame(await probeAccess('env'), { hasDevice: true, hasControllingTty: true });
  t.strictSame(await probeAccess('cordon run'), { hasDevice: false, hasControllingTty: true });
  t.strictSame(await probeAccess('cordon run --no-pty'), { hasDevice: false, hasControllingTty: false });
});

t.test('run prints the last lines of a job that exits immediately after writing them', async (t) => {
  const { readScreen, waitForScreen, typeLine, waitForStatus: waitForExitStatus } = await startTerminal(t);
  await typeLine('cordon run seq 4300');
  await waitForScreen(/^4300/m);
  t.equal(await waitForExitStatus(), 0);
  t.match(await readScreen(), /4299 *\n4300 *\n\[0\]/);
});

t.test('run does not read the terminal in the background, and reads it after fg', async (t) => {
  const { enterCommand, waitForScreen, typeLine, waitForStatus: waitForExitStatus } = await startTerminal(t);
  await enterCommand(`cordon run -c 'echo "wait"ing; read word; echo "got $word"' &`);
  await waitForScreen(/waiting/);
  // The second line stays in the terminal's input queue during the sleep, where a background reader would consume it.
  await typeLine('sleep 0.3\rjobs');
  await waitForScreen(/Running/);
  await typeLine('fg');
  await typeLine('input');
  await waitForScreen(/^got input/m);
  t.equal(await waitForExitStatus(), 0);
});

t.test('run --no-pty stops the job on Ctrl-Z, continues it on bg and terminates it on Ctrl-C', async (t) => {
  const {
    enterCommand,
    waitForScreen,
    pressKeys,
    typeLine,
    readPaneState,
    waitForStatus: waitForExitStatus,
  } = await startTerminal(t);
  const { sandbox } = await runJson('cordon sandbox open --json');
  const readJobState = async () =>
    (await runJson(`cordon sandbox run ${sandbox} --json -c 'cat /proc/$(</tmp/pid)/stat'`)).stdout;
  await enterCommand(`cordon sandbox run ${sandbox} --no-pty -c 'echo $$ >/tmp/pid; echo "wait"ing; exec sleep 600'`);
  await waitForScreen(/^waiting/m);
  await pressKeys('C-z');
  await waitForScreen(/Stopped/);
  await waitUntil(async () => (await readJobState()).includes(') T '));
  await typeLine('bg');
  await waitUntil(async () => (await readJobState()).includes(') S '));
  await typeLine('sleep 0.3\rjobs');
  await waitForScreen(/Running/);
  await typeLine('clear; fg');
  await waitForScreen(/^cordon sandbox run/);
  // bash prints the command before it makes the job the foreground process group.
  await waitUntil(async () => (await readPaneState('#{pane_current_command}')) !== 'bash');
  await pressKeys('C-c');
  t.equal(await waitForExitStatus(), 130);
});

t.test('run, eval, cat and logs drop clipboard and title sequences on a terminal, and not on a pipe', async (t) => {
  const { enterCommand, readPaneState, waitForStatus: waitForExitStatus, runTmux } = await startTerminal(t);
  await runTmux('set-option', '-s', 'set-clipboard', 'on');
  const payload = '\x1b]52;c;Y2FuYXJ5\x07\x1b]2;canary\x07\x1b[32mgreen\x1b[m\n';
  writeFileSync(join(workspace, 'payload'), payload);
  const { sandbox } = await runJson('cordon sandbox open --json');
  const backgroundProcess = await runJson(`cordon sandbox start ${sandbox} --json -- cat payload`);
  const readTerminalEffects = async () =>
    [await runTmux('list-buffers'), await readPaneState('#{pane_title}')].map((text) => text.includes('canary'));
  for (const command of [
    'cordon run cat payload',
    `cordon run -c 'cat payload >&2' >/dev/null`,
    `cordon eval 'console.log(${JSON.stringify(payload)})'`,
    `cordon sandbox run ${sandbox} --no-pty cat payload`,
    `cordon sandbox cat ${sandbox} payload`,
    `cordon sandbox cat ${sandbox} payload --offset 0`,
    `cordon sandbox logs ${sandbox} ${backgroundProcess.process} --follow`,
  ]) {
    await enterCommand(command);
    t.equal(await waitForExitStatus(), 0, command);
    t.match(await runTmux('capture-pane', '-p', '-e'), '\x1b[32mgreen');
    t.strictSame(await readTerminalEffects(), [false, false]);
  }
  await enterCommand('cordon run -n cat payload | tee copy');
  await waitForExitStatus();
  t.equal(readFileSync(join(workspace, 'copy'), 'utf8'), payload);
  t.strictSame(await readTerminalEffects(), [true, true]);
});

t.test('run supports the screen output and key input of less and tmux', async (t) => {
  const { waitForScreen, pressKeys, typeLine, waitForStatus: waitForExitStatus } = await startTerminal(t);
  await typeLine(`cordon run -c 'seq 200 | less'`);
  await waitForScreen(/^29 *\n:/m);
  await pressKeys('G');
  await waitForScreen(/^200 *\n\(END\)/m);
  await pressKeys('q');
  t.equal(await waitForExitStatus(), 0);
  await typeLine(`cordon run -- tmux -f /dev/null new-session -s inner 'read word; echo "got $word"; read word'`);
  await waitForScreen(/^\[inner\]/m);
  await typeLine('input');
  await waitForScreen(/^got input/m);
  await pressKeys('Enter');
  t.equal(await waitForExitStatus(), 0);
});

t.test('secret set reads the value without echo', async (t) => {
  const { socket, getRequests } = await startScriptedDaemon(t);
  const {
    enterCommand,
    waitForScreen,
    readScreen,
    pressKeys,
    typeLine,
    readModes,
    waitForStatus: waitForExitStatus,
  } = await startTerminal(t);
  const initialModes = await readModes();
  const startPrompt = async () => {
    await enterCommand(`CORDON_SOCKET=${socket} cordon secret set KEY`);
    await waitForScreen(/Value of KEY: *\n*$/);
  };
  await startPrompt();
  await typeLine('canarx\x7fy');
  t.equal(await waitForExitStatus(), 0);
  t.notMatch(await readScreen(), /canar/);
  await startPrompt();
  await pressKeys('partial', 'C-c');
  t.equal(await waitForExitStatus(), 130);
  await startPrompt();
  await typeLine('two\rlines');
  t.equal(await waitForExitStatus(), 125);
  t.strictSame(getRequests('secret.set'), [{ name: 'KEY', value: 'canary' }]);
  t.equal(await readModes(), initialModes);
});
