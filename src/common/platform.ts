/** docs/macos.md lists the differences between Linux and macOS. */
export const isMac = process.platform === 'darwin';
