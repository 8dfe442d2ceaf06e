/** Makes Maven use the job's settings and the gateway's proxy. Java reads neither HOME nor HTTPS_PROXY. */
import { join } from 'node:path';
import type { GeneratedFile } from '../../plan.ts';

const PROXY_XML =
  '<proxies><proxy><id>cordon</id><host>${address%:*}</host><port>${address##*:}</port><username>cordon</username>' +
  '<password>${password%@*}</password><nonProxyHosts>${NO_PROXY:+localhost|127.0.0.1}</nonProxyHosts></proxy></proxies>';

/**
 * `mvn` and `mvnw` source this script, so it can add arguments. A proxy's port must be a literal in a settings file,
 * and it is not known until the sandbox exists. MAVEN_OPTS has no quoting.
 */
const MAVENRC = `case $HOME in
  *" "*) export JAVA_TOOL_OPTIONS="$JAVA_TOOL_OPTIONS '-Duser.home=$HOME'" ;;
  *) MAVEN_OPTS="$MAVEN_OPTS -Duser.home=$HOME"
esac
cordon_settings=$HOME/.m2/global-settings.xml
case $HTTPS_PROXY in http://cordon:*)
  cordon_settings=$(
    address=\${HTTPS_PROXY##*@} password=\${HTTPS_PROXY#http://cordon:} file=$HOME/.m2/proxy-settings.xml
    sed "s#</settings>#${PROXY_XML}&#" "$cordon_settings" >"$file.$$" && mv "$file.$$" "$file" && echo "$file"
  )
esac
set -- "$@" -gs "$cordon_settings"
if [ -f "$HOME/.m2/global-toolchains.xml" ]; then set -- "$@" -gt "$HOME/.m2/global-toolchains.xml"; fi
`;

/** Returns `files` with the startup script, and with a global settings file to which it can add the proxy. */
export function addMavenFiles(files: readonly GeneratedFile[], home: string): GeneratedFile[] {
  const path = join(home, '.m2/global-settings.xml');
  const content = String(files.find((file) => file.path === path)?.content ?? '');
  return [
    ...files.filter((file) => file.path !== path),
    { path, content: /^(?:<settings\/>\n)?$/.test(content) ? '<settings></settings>\n' : content },
    { path: join(home, '.mavenrc'), content: MAVENRC },
  ];
}
