// Fixtures that start `cordon console` and Chromium.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { CLI_PATH, waitUntil } from '../../support/daemon.js';

export async function startConsole(t, daemon, { args = [], env = {}, cwd = daemon.createWorkspace() } = {}) {
  const command = ['-u', 'NODE_OPTIONS', process.execPath, CLI_PATH, 'console', '--json', ...args];
  const child = spawn('env', command, { cwd, env: { ...daemon.env, ...env }, stdio: ['ignore', 'pipe', 'inherit'] });
  const exitPromise = once(child, 'exit');
  let stdout = '';
  child.stdout.on('data', (text) => (stdout += text));
  const stopConsole = () => (child.kill(), exitPromise);
  t.teardown(stopConsole);
  async function readJsonLine() {
    await waitUntil(() => stdout.endsWith('\n'));
    const message = JSON.parse(stdout);
    stdout = '';
    return message;
  }
  const createLoginUrl = async () => (child.kill('SIGUSR2'), (await readJsonLine()).url);
  return { ...(await readJsonLine()), createLoginUrl, stopConsole };
}

export async function startBrowser(t, env = {}) {
  const { chromium } = await import('playwright-core');
  const chromiumPaths = process.env.PATH.split(':').map((directory) => join(directory, 'chromium'));
  const browser = await chromium.launch({
    executablePath: chromiumPaths.find(existsSync) ?? 'chromium',
    args: ['--disable-gpu', '--disable-quic'],
    env: { ...process.env, ...env },
  });
  t.teardown(() => browser.close());
  return browser;
}
