/** Pure: replaces /proc/net, which describes the host's network namespace. */
import { join } from 'node:path';
import type { HostedLayout } from '../hosted/layout.ts';

/** The addresses that native/launcher/network/interfaces.c lists. Without this file, Java disables IPv6. */
const IF_INET6 = `00000000000000000000000000000001 01 80 10 80       lo
fe800000000000000000000000000001 01 40 20 80       lo
`;

export function addProcNet(layout: HostedLayout): HostedLayout {
  const { paths, initialFiles } = layout;
  const target = join(paths.generatedDirectory, 'net');
  return {
    ...layout,
    paths: { ...paths, redirects: [...paths.redirects, { path: '/proc/net', target }] },
    initialFiles: {
      ...initialFiles,
      files: [...initialFiles.files, { path: join(target, 'if_inet6'), content: IF_INET6 }],
    },
  };
}
