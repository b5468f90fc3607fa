# Completes bayesimg's commands and options, and otherwise file names. In ~/.bashrc:
#   source <(bayesimg share completions/bayesimg.bash)
# shellcheck shell=bash

_bayesimg() {
    local name=${1##*/}
    name=${name//-/_}
    mapfile -t COMPREPLY < <(
        env COMP_WORDS="${COMP_WORDS[*]}" COMP_CWORD="$COMP_CWORD" \
            "_${name^^}_COMPLETE=bash_complete" "$1" 2>/dev/null | sed -n 's/^plain,//p'
    )
}

# shellcheck disable=SC2046
complete -o default -F _bayesimg bayesimg $(compgen -c bayesimg-)
