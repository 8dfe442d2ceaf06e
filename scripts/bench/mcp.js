import { CLI_PATH } from '../../test/support/daemon.js';

/** Starts `cordon mcp` under the official client. Returns a function that calls a tool. */
export async function startMcp(bench, workspace, ...flags) {
  // Imported lazily: a larger heap slows this process's `spawn`, which is the reference for other rows.
  const { Client } = await import('@modelcontextprotocol/client');
  const { StdioClientTransport } = await import('@modelcontextprotocol/client/stdio');
  const client = new Client({ name: 'bench', version: '1' });
  bench.teardown(() => client.close());
  const args = [CLI_PATH, 'mcp', '--workspace', workspace, ...flags];
  const { env } = bench.daemon;
  await client.connect(new StdioClientTransport({ command: process.execPath, args, env, stderr: 'ignore' }));
  return async (name, input = {}) => {
    const { isError, content, structuredContent } = await client.callTool({ name, arguments: input });
    if (isError) throw new Error(`the MCP tool ${name} failed: ${content[0].text}`);
    return structuredContent;
  };
}
